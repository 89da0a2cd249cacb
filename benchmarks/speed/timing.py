"""The one definition of a steady rate, which all contenders share."""

import itertools
import time
from collections.abc import Callable, Iterable
from functools import partial

Mark = tuple[float, int]  # a time, and the images that were finished by then
Pass = Callable[[], float]  # goes through its images once, and returns images a second


def steady_rate(marks: list[Mark]) -> float:
    """Images a second, leaving out the first and last eighth.

    The first holds the start-up. In the last, a reader that ran ahead has finished and left the cores to the model.
    """
    total = marks[-1][1]
    (start, before), (end, after) = (next(mark for mark in marks if 8 * mark[1] >= part * total) for part in (1, 7))
    return (after - before) / (end - start)


def rate_of(finished: Iterable[int]) -> float:
    """The steady rate of work that yields the size of each batch as it is finished."""
    return steady_rate([(time.perf_counter(), images) for images in itertools.accumulate(finished)])


def fastest(measure: Callable[[int, int], float], settings: Iterable[int], images: int) -> tuple[int, Pass]:
    """Tries `measure(setting, images)` on half a pass for each setting. Returns the best, and a whole pass with it."""
    best = max(sorted(set(settings)), key=lambda setting: measure(setting, images // 2))
    return best, partial(measure, best, images)
