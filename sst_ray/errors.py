"""Failures that end a command with a message instead of a traceback."""


class InputError(Exception):
    """Bad data or settings. The message names the file or key, the cause and the remedy. Exit status 2."""


class RunError(Exception):
    """A run that cannot go on, for a reason that the message gives in full. Exit status 1."""


class StorageError(RunError, OSError):
    """A store that stays down, or a disk that is full."""


class UnreadableImage(InputError):
    """One image that cannot be read. Among many it is skipped and listed."""
