"""Reads and writes command lines as the system's shell does. On Windows that is PowerShell."""

import re
import shlex
import shutil
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path

from strata.platform.system import IS_WINDOWS


def quote(word: str) -> str:
    if not IS_WINDOWS:
        return shlex.quote(word)
    if re.fullmatch(r"[\w+=:./\\-]+", word):
        return word
    if re.search(r'["$`%!\u201c-\u201e]|\\\Z', word):
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'"
    return f'"{word}"'  # cmd reads this too.


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def program(name: str) -> str:
    """Returns what starts a dependency's command. uv and pipx put only strata's own on the path."""
    own, found = shutil.which(name, path=sysconfig.get_path("scripts")), shutil.which(name)
    if not own or (found and Path(found).samefile(own)):
        return name
    return "& " * (IS_WINDOWS and quote(own) != own) + quote(own)


def split(text: str) -> list[str]:
    """Raises ValueError if a quote is left open. On Windows a backslash is part of a path, and escapes nothing."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", "" if IS_WINDOWS else "\\"
    return list(words)


def with_variables(variables: Mapping[str, str], command: str) -> str:
    """The values must need no quoting."""
    setting = "$env:{}='{}'; " if IS_WINDOWS else "{}={} "
    return "".join(setting.format(*each) for each in variables.items()) + command
