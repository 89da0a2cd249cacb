"""Brace ranges and lists, such as `shard-{000..127}.tar` and `{jan,feb}`."""

import re
from collections.abc import Iterable

from braceexpand import braceexpand

from sst_ray.errors import InputError

MOST_NAMES = 1_000_000  # LAION-2B has about 230,000 shards
_MOST_NESTED = 100
_TOKENS = re.compile(r"\{(?:(-?\d+)\.\.(-?\d+)|([A-Za-z])\.\.([A-Za-z]))(?:\.\.-?(\d+))?\}|[{},]")


def expand(pattern: str) -> Iterable[str]:
    count = _count(pattern)
    if count > MOST_NAMES:
        raise InputError(
            f"The braces in {pattern} make over {MOST_NAMES:,} names, which is the limit. "
            "Correct the range, or give the folder or a glob such as '*.tar'."
        )
    return braceexpand(pattern, escape=False) if count else [pattern]


def _count(pattern: str) -> int:
    """The number of names, found without making them. 0 if the braces are unbalanced, and so part of a name."""
    groups = [[1]]  # for each open brace, the number of names of each of its alternatives
    for token in _TOKENS.finditer(pattern):
        if token[0] == "{":
            groups.append([1])
        elif token[0] == ",":
            groups[-1] += [1] * (len(groups) > 1)
        elif token[0] != "}":
            first, last = (int(token[1]), int(token[2])) if token[1] else (ord(token[3]), ord(token[4]))
            groups[-1][-1] *= abs(last - first) // (int(token[5] or 1) or 1) + 1
        elif len(groups) == 1:
            return 0
        else:
            names = sum(groups.pop())
            groups[-1][-1] *= names
        if len(groups) > _MOST_NESTED:
            return 0
    return groups[0][0] if len(groups) == 1 else 0
