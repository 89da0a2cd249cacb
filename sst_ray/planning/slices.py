"""Which images of the stream each round of a fixed preset gets."""

from collections.abc import Iterator

from sst_ray.config.presets import PAPER_ROUNDS, PRESETS
from sst_ray.config.resolve import inherit_schedules, merge
from sst_ray.config.schedule import Schedule
from sst_ray.config.train import Round, TrainSettings
from sst_ray.errors import InputError
from sst_ray.planning.plan import Slice


def slices(settings: TrainSettings, phases: list[list[int]]) -> Iterator[tuple[int, Round, Slice]]:
    """Each round's phase, settings and slice. Segments that extend a run get rounds like its last."""
    rounds: list[Round] = []
    for number, segments in enumerate(phases):
        if segments:
            named = [] if rounds else _first_rounds(settings, segments)
            rounds = rounds or named
            yield from ((number, *each) for each in cut(segments, named, rounds[-1]))


def _first_rounds(settings: TrainSettings, segments: list[int]) -> list[Round]:
    """The rounds that the settings name, or else those of the preset."""
    if settings.rounds:
        return settings.rounds
    if settings.preset != "paper" or settings.is_dense:
        return [Round(pretrain=settings.pretrain, finetune=settings.supervised)]
    schedules = settings.model_dump(include={"pretrain", "supervised"})
    usual = Schedule.model_validate(PRESETS["paper"]["pretrain"]).model_dump()
    changes = {"pretrain": {key: value for key, value in schedules["pretrain"].items() if value != usual[key]}}
    rounds = [Round.model_validate(inherit_schedules(merge(entry, changes), schedules)) for entry in PAPER_ROUNDS]
    whole = min(len(segments) - 1, len(rounds))  # each source but the last is one slice
    sizes: list[int | None] = [None] * whole
    if rest := [entry.images or 0 for entry in rounds[whole:]]:
        scale = min(1, segments[-1] / sum(rest))
        sizes += [max(1, round(scale * images)) for images in rest[:-1]] + [None if scale < 1 else rest[-1]]
    return [
        entry.but(images=images, model=settings.model or entry.model)
        for entry, images in zip(rounds, sizes, strict=True)
    ]


def cut(segments: list[int], rounds: list[Round], last: Round) -> Iterator[tuple[Round, Slice]]:
    """Rounds take disjoint slices from segments of these sizes, in order. One left over gets a round like `last`."""
    at, rest = -1, 0
    for number, entry in enumerate(rounds, 1):
        if at + 1 < len(segments) and rest < (entry.images or 1):
            at, rest = at + 1, segments[at + 1]
        if rest < (entry.images or 1):
            raise InputError(
                f"Round {number} asks for {entry.images or 'the remaining'} images, but its source has {rest} "
                "left. Lower `images` in `rounds`, or add an --unlabeled source."
            )
        yield entry, Slice(segment=at, start=segments[at] - rest, images=entry.images or rest)
        rest -= entry.images or rest
    for later in range(at + 1, len(segments)):
        yield last, Slice(segment=later, images=segments[later])
