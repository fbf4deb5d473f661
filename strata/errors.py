"""The error that users see without a traceback."""


class StrataError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""


def first_line(error: Exception) -> str:
    """Another library's error as one sentence, to quote in a message."""
    return next(iter(str(error).splitlines()), type(error).__name__).rstrip(".") + "."
