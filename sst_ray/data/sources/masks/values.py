"""What a set of masks holds: the values of each, and whether they are all saved in one way."""

from collections import Counter

import numpy as np

from sst_ray.data.images.blurred_masks import DRIFT, Areas, histogram
from sst_ray.data.images.encoding import GREY, IGNORED, Encoding, Kind, Mask
from sst_ray.errors import InputError

_MOST_VALUES, _FEW_VALUES = 4096, 40
_ENOUGH_MASKS = 16
_EXPORT_AGAIN = "If it was saved as JPEG or resized with smoothing, export it again as PNG without that."


class MaskValues:
    """The distinct values of each mask, and statistics of the areas that they fill."""

    def __init__(self) -> None:
        self._masks: dict[str, Mask] = {}  # each with its distinct values in place of its pixels
        self._greys, self._colours = Areas(), Areas()
        self._seen = Counter[int]()  # in how many masks each stored value is

    def __len__(self) -> int:
        return len(self._masks)

    def add(self, name: str, mask: Mask) -> None:
        pixels = histogram(mask.stored)
        self._masks[name] = distinct = mask._replace(stored=np.array(list(pixels), np.int32))
        if len(pixels) > _MOST_VALUES:
            raise self.too_many_values()
        self._seen.update(pixels.keys())
        if not mask.lossy and len(pixels) <= _FEW_VALUES and min(map(self._seen.__getitem__, pixels)) > _ENOUGH_MASKS:
            return  # the areas of these values are known
        if mask.kind == "grey":
            self._greys.add(mask.stored, pixels)
        elif not (distinct.values("colour") % GREY).any():
            greys = distinct.values("grey").tolist()
            self._greys.add(mask.values("grey"), dict(zip(greys, pixels.values(), strict=True)))
        elif mask.kind == "colour":
            self._colours.add(mask.stored, pixels)

    def kind(self) -> Kind:
        masks = self._masks.values()
        indexed = [mask for mask in masks if mask.kind == "palette"]
        meanings = {pair for mask in indexed for pair in zip(mask.stored, mask.values("colour"), strict=True)}
        # An editor or optimiser may give each file a palette of its own, and then only the colours mean anything.
        if indexed and len(meanings) == len(dict(meanings)) and all(mask.kind != "colour" for mask in masks):
            return "palette"
        shown = (mask.values("colour") for mask in masks if mask.kind != "grey")
        return "colour" if any((colours % GREY).any() for colours in shown) else "grey"

    def palette(self) -> tuple[int, ...]:
        palette = np.zeros(256, int)
        for mask in self._masks.values():
            if mask.palette is not None:
                palette = np.where(palette, palette, mask.palette)
        return tuple(palette.tolist())

    def files(self, kind: Kind) -> dict[int, list[str]]:
        """The masks that hold each value, in the order of the values."""
        files: dict[int, list[str]] = {}
        for name, mask in self._masks.items():
            for value in set(mask.values(kind).tolist()):
                files.setdefault(value, []).append(name)
        return dict(sorted(files.items()))

    def is_blurred(self, kind: Kind) -> bool:
        areas = self._colours if kind == "colour" else self._greys
        is_noisy = any(mask.lossy and len(mask.stored) > 2 for mask in self._masks.values())
        return is_noisy or (kind != "palette" and areas.are_blurred())

    def filling_levels(self) -> list[int]:
        return self._greys.levels_of_areas()

    def levels(self, kind: Kind, count: int = 0) -> list[int]:
        """The grey levels of blurred masks, of which there may be known to be `count`."""
        if kind == "grey" and (levels := self._greys.levels(count)):
            for name, mask in self._masks.items():
                if not mask.lossy and len(mask.stored) > 1 and 0 < mask.values(kind).max() <= DRIFT:
                    raise InputError(
                        f"The masks are saved in two ways: {name} has class numbers, and {self._most_varied()[0]} has "
                        f"grey levels up to {levels[-1]}. Convert one kind to the other."
                    )
            return levels
        name, count = self._most_varied()
        raise InputError(
            f"{name} has {count:,} different values, with noise or soft edges that hide which of them are classes. "
            + _EXPORT_AGAIN
            + " If it is only black and white, name the two with `classes`." * (kind == "grey")
        )

    def too_many_values(self) -> InputError:
        name, count = self._most_varied()
        return InputError(
            f"{name} has {count:,} different values, and all masks together may have {IGNORED} classes of values up to "
            f"65,535. {_EXPORT_AGAIN}"
        )

    def refuse_two_encodings(self, encoding: Encoding, exempt: set[int], least_share: float = 0) -> None:
        """Refuses a set in which some masks hold class numbers 1, 2, ... and the others only levels or colours.

        With `least_share`, only if that share of the masks holds one or the other.
        """
        files, step = self.files(encoding.kind), GREY if encoding.kind == "colour" else 1
        values = [value for value in files if value > 0 and value not in exempt]
        numbers = [value for at, value in enumerate(values, 1) if value % step == 0 and value <= (2 * at - 1) * step]
        shown = [value for value in values if value not in numbers]
        if not numbers or not shown or (step == 1 and shown[0] < 2 * numbers[-1] + 20):
            return
        numbered, others = ({name for value in some for name in files[value]} for some in (numbers, shown))
        others = {name for name in others if len(self._masks[name].stored) > 1}  # one that is all 255 tells nothing
        if others and not numbered & others and len(numbered | others) > least_share * len(self):
            first, second = min(numbered), min(others)
            raise InputError(
                f"The masks are saved in two ways: {len(numbered)} like {first}, which has "
                f"{self._listed(first, encoding)}, and {len(others)} like {second}, which has "
                f"{self._listed(second, encoding)}. Convert one kind to the other. If the values are meant so, train "
                "with --ignore-label for those to leave out, or name them all with `classes`."
            )

    def _listed(self, name: str, encoding: Encoding) -> str:
        return " and ".join(map(encoding.name_of, self._masks[name].values(encoding.kind).tolist()[:4]))

    def _most_varied(self) -> tuple[str, int]:
        return max(((name, len(mask.stored)) for name, mask in self._masks.items()), key=lambda pair: pair[1])
