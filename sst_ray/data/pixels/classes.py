"""Works out from the labelled masks how they are encoded and what their classes are."""

import re

import numpy as np

from sst_ray.data.names import some
from sst_ray.data.pixels.encoding import GREY, IGNORED, Encoding, Kind, Mask
from sst_ray.errors import InputError

_VOID = 255


class Census:
    """The values that each mask holds, and how many pixels have them."""

    def __init__(self) -> None:
        self._masks: dict[str, tuple[Mask, np.ndarray]] = {}

    def add(self, name: str, mask: Mask) -> None:
        values, pixels = np.unique(mask.stored, return_counts=True)
        self._masks[name] = mask._replace(stored=values), pixels
        if len(values) > 4096:
            raise InputError(_too_many(name, len(values)))

    def encoding(self, ignore: list[int | str] | None, class_count: int | None) -> Encoding:
        kind = self._kind()
        files: dict[int, list[str]] = {}
        for name, (mask, _) in self._masks.items():
            for value in mask.values(kind).tolist():
                files.setdefault(value, []).append(name)
        if kind == "grey" and not class_count and self._is_blurred():
            return Encoding(kind=kind, values=(0, 255), blurred=True)

        others = sorted(set(files) - {_VOID})
        void = kind != "colour" and _are_numbered(others)  # beside 0 alone, 255 is the foreground
        ignored = {_VOID} if ignore is None and void else {_value(entry, kind) for entry in ignore or []}
        values = sorted(set(files) - ignored)
        if class_count and (len(values) != class_count or _are_numbered(values[:-1])) and kind != "colour":
            values = [value for value in range(class_count + len(ignored)) if value not in ignored][:class_count]
        elif kind != "colour" and _are_numbered(usual := self._without_strays(values, files)):
            values = [value for value in range(usual[0], usual[-1] + 1) if value not in ignored]

        encoding = Encoding(
            kind=kind, values=tuple(values), ignored=tuple(sorted(ignored)), palette=self._palette(kind)
        )
        names = some(map(encoding.name_of, values))
        if strange := sorted(set(files) - set(values) - ignored):
            raise InputError(
                f"{files[strange[0]][0]} has the value {encoding.name_of(strange[0])}, which is outside the classes "
                f"({names}). Mend the mask, add --ignore-label {strange[0]}, or name all classes with `classes`."
            )
        if len(values) > IGNORED:
            name = max(self._masks, key=lambda name: len(self._masks[name][1]))
            raise InputError(_too_many(name, len(self._masks[name][1])))
        if len(values) < 2 or len(values) != (class_count or len(values)):
            wanted = f"`classes` names {class_count}" if class_count else "at least two are needed"
            raise InputError(
                f"The masks, such as {next(iter(self._masks))}, have {len(values)} classes ({names}), but {wanted}. "
                "Check the masks and --ignore-label."
            )
        return encoding

    def _kind(self) -> Kind:
        masks = [mask for mask, _ in self._masks.values()]
        indexed = [mask for mask in masks if mask.kind == "palette"]
        meanings = {pair for mask in indexed for pair in zip(mask.stored, mask.values("colour"), strict=True)}
        # An editor or optimiser may give each file a palette of its own, and then only the colours mean anything.
        if indexed and len(meanings) == len(dict(meanings)) and all(mask.kind != "colour" for mask in masks):
            return "palette"
        shown = (mask.values("colour") for mask in masks if mask.kind != "grey")
        return "colour" if any((colours % GREY).any() for colours in shown) else "grey"

    def _palette(self, kind: Kind) -> tuple[int, ...]:
        palette = np.zeros(256, int)
        indexed = [mask for mask, _ in self._masks.values() if mask.palette is not None and kind == "palette"]
        for mask in indexed:
            palette = np.where(palette, palette, mask.palette)  # type: ignore[arg-type]
        return tuple(palette.tolist()) if indexed else ()

    def _is_blurred(self) -> bool:
        values = np.concatenate([mask.values("grey") for mask, _ in self._masks.values()])
        pixels = np.concatenate([pixels for _, pixels in self._masks.values()])
        nearly_white = len(np.unique(values[(values > 200) & (values < 255)]))
        return bool(
            values.max() < 256 and nearly_white > 3 and pixels[abs(values - 127.5) > 100].sum() > 0.8 * pixels.sum()
        )

    def _without_strays(self, values: list[int], files: dict[int, list[str]]) -> list[int]:
        """Drops values that lie far above the others and occur in one mask of several."""
        while len(values) > 2 and len(files[values[-1]]) == 1 < len(self._masks) and values[-1] > 2 * values[-2] + 20:
            values = values[:-1]
        return values


def _are_numbered(values: list[int]) -> bool:
    """Whether these look like class numbers, as opposed to grey levels that were chosen to be seen."""
    return len(values) >= 2 and values[-1] < max(48, 3 * len(values)) and values[-1] < _VOID


def _value(given: int | str, kind: Kind) -> int:
    if re.fullmatch(r"\d+", str(given)):
        return int(given) * (GREY if kind == "colour" and int(given) < 256 else 1)
    if not re.fullmatch(r"#[0-9a-fA-F]{6}", str(given)) or kind == "palette":
        raise InputError(
            f"--ignore-label {given} is not a value of these masks. Give a number, or a colour as #rrggbb."
        )
    return int(str(given)[1:], 16) // (1 if kind == "colour" else GREY)


def _too_many(name: str, count: int) -> str:
    return (
        f"{name} has {count:,} different values, and all masks together may have {IGNORED} classes. If it was saved as "
        "JPEG or resized with smoothing, export it again as PNG without that."
    )
