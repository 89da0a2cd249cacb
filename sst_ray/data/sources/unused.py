"""Notes that name the files of a source that were not used."""

from collections import defaultdict

from sst_ray.data.sources.names import some

NOT_USED = "not used, as"
ONE_FOR_EACH = "labels are not read from a file for each image"
_MOST_NAMED, _EXAMPLES = 20, 3


class UnusedFiles:
    """The files that may hold labels and gave none, by the reason."""

    def __init__(self) -> None:
        self._keys: dict[tuple[str, str, str], list[str]] = defaultdict(list)

    def add(self, key: str, reason: str, remedy: str = "", what: str = "") -> None:
        """`what`, such as "The labels in ", says that the rest of the file is used."""
        self._keys[reason, remedy, what].append(key)

    def __contains__(self, key: str) -> bool:
        return any(key in keys for keys in self._keys.values())

    def notes(self) -> list[str]:
        notes = []
        for (reason, remedy, what), keys in self._keys.items():
            if reason == ONE_FOR_EACH:  # only the first of those are known
                subject, others = f"Files such as {some(keys[:_EXAMPLES])} are", ""
            else:
                subject, others = f"{what}{keys[0]} {'are' if what else 'is'}", some(keys[1:], _MOST_NAMED)
            sentences = [f"{subject} {NOT_USED} {reason}.", others and f"The same goes for {others}.", remedy]
            notes.append(" ".join(filter(None, sentences)))
        return notes
