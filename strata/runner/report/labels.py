"""Names cut to the room that a plot has. The report's tables have them whole."""

import re
import unicodedata

from strata.runner.records.findings import ArmFindings, one_line

_MOST_LINES = 4


def arm_label(arm: ArmFindings, columns: int) -> str:
    return _wrapped(f"{arm.number}: {arm.name}{arm.marks}", columns)


def policy_label(arm: ArmFindings, columns: int) -> str:
    """For all arms that are equal to this one but for memory.ram."""
    name = ",".join(part for part in arm.name.split(",") if not part.startswith("memory.ram="))
    return _wrapped((name or "this policy") + arm.marks, columns)


def _wrapped(text: str, columns: int) -> str:
    """Without the folders of paths, and broken after commas where that will do."""
    name = re.sub(r"(?<==)[/~][^,=]*/(?=[^,])", "…/", one_line(text))
    lines = [""]
    for part in re.findall(r"[^, ]+,?|,", name):
        pieces = [part] if width(part) <= columns - 4 else re.findall(r"[^-_/=.]{1,12}[-_/=.]?|.", part)
        for piece in [f" {pieces[0]}", *pieces[1:]]:
            if width(lines[-1] + piece) > columns:
                lines.append("")
            lines[-1] = (lines[-1] + piece).lstrip()
    if len(lines) > _MOST_LINES:
        lines[2:-1] = [f"…{lines[-2]}"]  # the end of a name tells more than its middle
    return "\n".join(lines)


def cut(text: str, columns: int) -> str:
    text = one_line(text)[: columns + 1]
    if width(text) <= columns:
        return text
    while text and width(text) >= columns:
        text = text[:-1]
    return f"{text}…"


def width(text: str) -> int:
    """In columns, of which a CJK character takes two."""
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)
