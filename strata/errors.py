"""The error that users see without a traceback."""


class StrataError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""
