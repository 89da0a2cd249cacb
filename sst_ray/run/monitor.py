"""Tells the user how stages are going, and enters the finished ones in the summary."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sst_ray.engine.stage import Stage
from sst_ray.errors import StorageError
from sst_ray.reporting.curves import write_curve
from sst_ray.reporting.progress import Display
from sst_ray.reporting.summary import Summary
from sst_ray.reporting.words import duration


@dataclass
class Monitor:
    summary: Summary
    display: Display

    def note(self, line: str) -> None:
        self.summary.content["notes"].append(line)
        self.display.say(line)

    def account(self, stage: Stage, reused: bool) -> None:
        record = stage.record()
        assert record is not None
        self.display.clear()
        self.summary.add_stage(stage.name, stage.key, record, reused)
        if (count := record.get("micro_batches", 1)) > 1:
            self.note(f"{stage.name} took each batch in {count} parts, to fit the device's memory.")
        self.summary.write()
        write_curve(self.summary.run, stage.name, record)
        ending = "reused" if reused else f"{record['images']:,} images in {duration(record['seconds'])}"
        self.display.say(f"{stage.name}: {ending}")

    @contextlib.contextmanager
    def watching(self, stages: Sequence[Stage]) -> Iterator[None]:
        """Shows the stages' progress, and enters each in the summary as it finishes."""
        waiting, stop = list(stages), threading.Event()

        def look() -> None:
            while waiting and waiting[0].record():
                self.account(waiting.pop(0), reused=False)
            if waiting:
                progress = waiting[0].progress() or {"done": 0, "images": 0}
                self.display.show(waiting[0].name, progress["done"], progress["images"], progress.get("loss"))

        def watch() -> None:
            written = time.time()
            while not stop.wait(1):
                with contextlib.suppress(OSError, StorageError):  # the stage itself reports a store that stays down
                    look()
                    if time.time() - written > 10:  # so that a killed command's time is still counted
                        self.summary.write()
                        for stage in waiting[:1]:
                            write_curve(self.summary.run, stage.name, stage.progress() or {})
                        written = time.time()

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            look()
            self.display.clear()
