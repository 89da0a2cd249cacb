"""Progress on stderr: bars on a terminal, plain lines elsewhere."""

import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from sst_ray.reporting.words import duration

_PLAIN_LINE_SECONDS = 15


class Display:
    def __init__(self, quiet: bool = False) -> None:
        self.console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        text = TextColumn("{task.fields[text]}", markup=False)
        name = TextColumn("{task.description}", markup=False)
        self._bars = Progress(name, BarColumn(), text, console=self.console, transient=True, redirect_stdout=False)
        self._bar: TaskID | None = None
        self._name = ""
        self._first = (0.0, 0.0, 0)
        self._printed = 0.0

    def say(self, line: str) -> None:
        self.console.print(line)

    def show(self, name: str, done: float, images: int, loss: float | None = None) -> None:
        now = time.time()
        if name != self._name:
            self.clear()
            self._name, self._first, self._printed = name, (now, done, images), now
        if not self._first[1]:  # rates count from the first sign of work, not from the start of the workers
            self._first = now, done, images
        since, done_before, images_before = self._first
        text = f"{done:4.0%}"
        if done > done_before:
            left = (1 - done) * (now - since) / (done - done_before)
            text += f"  {(images - images_before) / (now - since):,.0f} images/s  {duration(left)} left"
        if loss is not None:
            text += f"  loss {loss:.3f}"
        if self.console.is_terminal:
            if self._bar is None:
                self._bar = self._bars.add_task(name, total=1, text=text)
                self._bars.start()
            self._bars.update(self._bar, completed=done, text=text)
        elif now - self._printed > _PLAIN_LINE_SECONDS:
            self._printed = now
            self.say(f"{name}: {text}")

    def clear(self) -> None:
        if self._bar is not None:
            self._bars.stop()
            self._bars.remove_task(self._bar)
        self._bar, self._name = None, ""
