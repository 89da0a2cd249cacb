"""Failures that end a command with a message instead of a traceback."""

from sst_ray.redaction import redacted


class _Explained(Exception):
    """A message may quote whatever the user gave, so the secrets of URLs are taken out of it."""

    def __init__(self, *parts: object) -> None:
        super().__init__(*(redacted(part) if isinstance(part, str) else part for part in parts))


class InputError(_Explained):
    """Bad data or settings. The message names the file or key, the cause and the remedy. Exit status 2."""


class RunError(_Explained):
    """A run that cannot go on, for a reason that the message gives in full. Exit status 1."""


class Paused(RunError):
    """Training that was asked to stop, and has saved."""


class StorageError(RunError):
    """A store that stays down, or a disk that is full. It is no OSError, which would pass for a wrong path."""


class NoFirstAnswer(StorageError, OSError):
    """A store that has never answered, so its address may well be wrong."""


class NoRoom(RunError):
    """A local copy that would fill the disk."""


class UnreadableImage(InputError):
    """One image that cannot be read. Among many it is skipped and listed."""
