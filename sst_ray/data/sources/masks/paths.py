"""What the path of a picture says: whether it is an image or a label, and of which scene."""

import functools
import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from typing import Literal, NamedTuple

from sst_ray.data.sources.names import is_image, shared_start, without_ending
from sst_ray.data.sources.parts import part_named

Side = Literal["image", "label", "other"]

_IMAGE = r"(?:jpeg)?images?|imgs?|rgb|photos?|inputs?|originals?"
MASK_WORDS = (
    r"masks?|msks?|labels?|lbls?|annotations?|annots?|anns?|gts?|(?:ground[-_ ]?)?truths?|segs?|segmaps?"
    r"|segmentations?(?:class)?|trimaps?"
)
_LABEL = {"segment": MASK_WORDS, "normals": r"normals?"}
_OTHER = {"segment": r"normals|depths?", "normals": rf"{MASK_WORDS}|depths?"}
_FILLER = r"ground|class|dir|maps?|png|jpe?g|tiff?|npy|zip|tar|gz|tgz"
_ROLE = re.compile("|".join([_IMAGE, *_LABEL.values(), _FILLER]))
_INSTANCES = re.compile(r"objects?|instances?|inst|panoptic")
_VISUALISATION = re.compile(r"vi[sz]|visuali[sz]\w+|overlays?|previews?")
_DERIVED = re.compile(rf"{_INSTANCES.pattern}|{_VISUALISATION.pattern}|colou?r(?:ed)?|rgb")
_JOINED = re.compile(rf"\b(train|val|test)(?=(?:{_ROLE.pattern})\b)")  # as in trainannot
_SHORT_PARTS = {"tr": "train", "ts": "test"}  # as in nnU-Net's imagesTr
_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_TAIL = re.compile(r"[-_. ][^\W\d_][^\W_]*$")


class PicturePath(NamedTuple):
    folders: tuple[str, ...]  # below those that all pictures share
    stem: str
    part: str | None
    series: tuple[str, str, str]  # the folder, a last word that many files there have, and the ending

    @property
    def is_array(self) -> bool:
        return self.series[2] == ".npy"


def parse(keys: list[str]) -> list[PicturePath]:
    steps = [unicodedata.normalize("NFC", key).split("/") for key in keys]
    shared = len(shared_start([own[:-1] for own in steps]))
    stems = [without_ending(own[-1]) for own in steps]
    tails = [(key.rpartition("/")[0], "".join(_TAIL.findall(stem))) for key, stem in zip(keys, stems, strict=True)]
    in_folder, with_tail = Counter(folder for folder, _ in tails), Counter(tails)
    paths = []
    for own, stem, (folder, tail) in zip(steps, stems, tails, strict=True):
        series = folder, tail * (8 * with_tail[folder, tail] >= in_folder[folder]), own[-1][len(stem) :].lower()
        part = next(filter(None, map(_part, own[:-1])), None)
        paths.append(PicturePath(tuple(own[shared:-1]), without_ending(stem) if is_image(stem) else stem, part, series))
    return paths


@functools.lru_cache(4096)
def words(name: str) -> tuple[str, ...]:
    """Runs of letters and of digits, in lower case."""
    return tuple(re.findall(r"\d+|[^\W\d_]+", _JOINED.sub(r"\1 ", _BREAK.sub(" ", name).casefold())))


def without_roles(name: str) -> tuple[str, ...]:
    """The words that do not say what kind of file it is. Those for a part are made alike."""
    return tuple(part_named(word) or word for word in words(name) if not _ROLE.fullmatch(word))


def before_label_word(stem: str, task: str) -> tuple[str, ...]:
    own = words(stem)
    end = next((at for at, word in enumerate(own) if re.fullmatch(_LABEL[task], word)), len(own))
    return without_roles(" ".join(own[:end]))


@functools.lru_cache(4096)
def side_of(name: str, task: str) -> Side | None:
    """What the name of a folder or a stem says that its files are."""
    own = words(name)
    if any(re.fullmatch(_LABEL[task], word) for word in own):
        return "other" if any(map(_INSTANCES.fullmatch, own)) else "label"
    if any(re.fullmatch(_OTHER[task], word) or _VISUALISATION.fullmatch(word) for word in own):
        return "other"
    return "image" if any(re.fullmatch(_IMAGE, word) for word in own) else None


def is_derived(word: str) -> bool:
    """Whether it marks a further rendering of labels, which is not the one with the classes."""
    return _DERIVED.fullmatch(word) is not None


def without_shared_endings(paths: dict[int, PicturePath]) -> dict[int, str]:
    """Each stem without the last words that its whole series has, as in `_leftImg8bit` or `_manual1`."""
    by_series = defaultdict(list)
    for at, path in paths.items():
        by_series[path.series].append(at)
    stems: dict[int, str] = {}
    for members in by_series.values():
        pieces = [re.split(r"[-_. ]", paths[at].stem) for at in members]
        shared = shared_start([own[:0:-1] for own in pieces])
        if len(members) == 1:  # of a single file, numbers cannot be taken for such an ending
            shared = list(itertools.takewhile(lambda piece: piece[:1].isalpha(), shared))
        stems |= {at: " ".join(own[: len(own) - len(shared)]) for at, own in zip(members, pieces, strict=True)}
    return stems


@functools.lru_cache(4096)
def _part(folder: str) -> str | None:
    own = words(folder)
    is_short = len(own) == 2 and _ROLE.fullmatch(own[0])
    return part_named(" ".join(own)) or (_SHORT_PARTS.get(own[1]) if is_short else None)
