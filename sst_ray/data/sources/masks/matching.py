"""Tells a source's images from their labels, and pairs them by their stems, whatever the folders are called."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from sst_ray.data.sources.masks.paths import (
    PicturePath,
    Side,
    before_label_word,
    is_derived,
    side_of,
    without_roles,
    without_shared_endings,
    words,
)

_SUFFIX = re.compile(r"(?i)[-_.](mask|label|gt|seg|segmentation|normals?|L)$")
_MOST_SERIES = 64  # whose pixels are looked at


class Pairing(NamedTuple):
    images: list[int]  # with or without a label
    photos: list[int]  # those, and other pictures that are not labels
    labels: dict[int, list[int]]  # for an image, the files that fit equally well as its label
    ambiguous: list[tuple[int, int]]  # images that one label fits equally well
    is_by_pixels: bool = False


def pair(
    paths: list[PicturePath], task: str, are_masks: Callable[[list[int]], bool], stated: Sequence[tuple[int, int]] = ()
) -> Pairing:
    """Names tell the labels, or else `are_masks` does. `stated` are files that a list puts on one line."""
    by_names = [_Matcher(paths, task, sides).pairing(stated) for sides in _sides_by_names(paths, task)]
    best = max(by_names, key=lambda pairing: len(pairing.labels))
    series = defaultdict(list)
    for at, path in enumerate(paths):
        series[path.series].append(at)
    if best.labels or task != "segment" or not 1 < len(series) <= _MOST_SERIES:
        return best
    stems, holders = without_shared_endings(dict(enumerate(paths))), defaultdict(set)
    for at, path in enumerate(paths):
        for stem in (path.stem, stems[at]):
            holders[without_roles(stem)].add(path.series)
    in_lists = {paths[at].series for line in stated for at in line}
    suspects = in_lists.union(*(some for some in holders.values() if len(some) > 1))
    masks = {name for name in suspects if are_masks(series[name])}
    sides = [_unless_other("label" if path.series in masks else "image", path, task) for path in paths]
    by_pixels = _Matcher(paths, task, sides).pairing(stated)._replace(is_by_pixels=True)
    return by_pixels if by_pixels.labels else best


def _sides_by_names(paths: list[PicturePath], task: str) -> Iterator[list[Side]]:
    """By the innermost folder that tells (seg/images/), by the outermost (masks/img/), and by the stem."""
    said = [[side for folder in path.folders if (side := side_of(folder, task))] for path in paths]
    readings: list[list[Side]] = [[sides[place] if sides else "image" for sides in said] for place in (-1, 0)]
    readings.append([_unless_other(side_of(path.stem, task) or "image", path, task) for path in paths])
    for at, sides in enumerate(readings):
        if sides not in readings[:at]:
            yield ["label" if p.is_array and side == "image" else side for p, side in zip(paths, sides, strict=True)]


def _unless_other(side: Side, path: PicturePath, task: str) -> Side:
    return "other" if any(side_of(folder, task) == "other" for folder in path.folders) else side


class _Matcher:
    def __init__(self, paths: list[PicturePath], task: str, sides: list[Side]) -> None:
        self._paths, self._task = paths, task
        self._images, self._labels = (
            {at: path for at, path in enumerate(paths) if sides[at] == side} for side in ("image", "label")
        )
        ours, theirs = (
            {without_roles(folder) for folder in {folder for path in some.values() for folder in path.folders}}
            for some in (self._images, self._labels)
        )
        # A folder's name that only one side has, such as 1st_manual, cannot tell one scene from another.
        self._shared = ours & theirs - {()}

    def pairing(self, stated: Sequence[tuple[int, int]]) -> Pairing:
        if not self._images or not self._labels:
            return Pairing([], [], {}, [])
        candidates: dict[int, list[int]] = defaultdict(list)  # the images that each label may be of
        for first, second in stated:
            for image, label in ((first, second), (second, first)):
                if image in self._images and label in self._labels and image not in candidates[label]:
                    candidates[label].append(image)
        listed = {images[0] for images in candidates.values()}
        free = {at: path for at, path in self._images.items() if at not in listed}
        task = self._task
        rules: list[tuple[Callable[[str], Hashable], Callable[[str], Hashable]]] = [
            (str, str),
            (str, lambda stem: _SUFFIX.sub("", stem)),
            (without_roles, without_roles),
            (without_roles, lambda stem: before_label_word(stem, task)),
        ]
        for of_image, of_label in rules:
            if waiting := {at: of_label(path.stem) for at, path in self._labels.items() if at not in candidates}:
                candidates |= self._candidates({at: of_image(path.stem) for at, path in free.items()}, waiting)
        # Only for series in which nothing pairs, as elsewhere a file without a partner is simply missing it.
        begun = {self._paths[at].series for label, images in candidates.items() for at in (label, *images)}
        rest = ({at: p for at, p in some.items() if p.series not in begun} for some in (self._images, self._labels))
        candidates |= self._candidates(*map(without_shared_endings, rest))
        return self._choose_among(candidates)

    def _candidates(self, images: Mapping[int, Hashable], labels: Mapping[int, Hashable]) -> dict[int, list[int]]:
        by_name = defaultdict(list)
        for at, stem in images.items():
            by_name[self._place(at), stem].append(at)
        candidates = {}
        for at, stem in labels.items():
            part = self._paths[at].part
            named = by_name.get((self._place(at), stem), [])
            if found := [image for image in named if not part or self._paths[image].part in (None, part)]:
                candidates[at] = found
        return candidates

    def _place(self, at: int) -> tuple[tuple[str, ...], ...]:
        return tuple(sorted(name for name in map(without_roles, self._paths[at].folders) if name in self._shared))

    def _choose_among(self, candidates: dict[int, list[int]]) -> Pairing:
        paths, by_image, ambiguous = self._paths, defaultdict(list), []
        for label, images in candidates.items():
            best = _lowest({at: (not self._is_named_image(at), self._has_own_folder(at)) for at in images})
            by_image[best[0]].append(label)
            ambiguous += [(best[0], other) for other in best[1:2]]
        labels = {
            image: sorted(_lowest({at: self._rank(at, image) for at in some}), key=lambda at: paths[at].is_array)
            for image, some in sorted(by_image.items())
        }
        matched = {image for images in candidates.values() for image in images}
        shapes = {(self._is_named_image(at), len(paths[at].folders)) for at in labels}

        def lacks_label(at: int) -> bool:
            """As opposed to a picture of something else, such as a legend."""
            is_like_the_rest = (False, len(paths[at].folders)) in shapes
            return at not in matched and (self._is_named_image(at) or is_like_the_rest)

        return Pairing(
            [at for at in self._images if at in labels or lacks_label(at)], [*self._images], labels, ambiguous
        )

    def _is_named_image(self, at: int) -> bool:
        return any(side_of(folder, self._task) == "image" for folder in self._paths[at].folders)

    def _has_own_folder(self, at: int) -> bool:
        return any(name and name not in self._shared for name in map(without_roles, self._paths[at].folders))

    def _rank(self, label: int, image: int) -> tuple[bool, bool]:
        """masks/a.png comes before masks_old/a.png, and that before masks_overlay/a.png."""
        theirs, own = (" ".join((*self._paths[at].folders, self._paths[at].stem)) for at in (image, label))
        in_stem = set(without_roles(self._paths[label].stem)) - set(without_roles(theirs))
        is_qualified = self._has_own_folder(label) or not all(map(str.isdigit, in_stem))
        return any(map(is_derived, set(words(own)) - set(words(theirs)))), is_qualified


def _lowest(ranks: dict[int, tuple[bool, bool]]) -> list[int]:
    least = min(ranks.values())
    return [at for at, rank in ranks.items() if rank == least]
