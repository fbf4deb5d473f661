"""The error that users see without a traceback, and how to quote others in it."""


class StrataError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""


def first_line(error: Exception) -> str:
    """Another library's error as one sentence, to quote in a message."""
    return next(iter(str(error).splitlines()), type(error).__name__).rstrip(".") + "."


def printable(text: str, most: int = 1000) -> str:
    """A stranger's text as one short line, with no control character."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:most])
