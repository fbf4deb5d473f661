"""Renders Markdown line by line as it streams, so that a long answer costs no more for each word than a short one."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import Markdown, TableElement
from rich.rule import Rule
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from strata.cli.chat_screen import rows_of
from strata.platform.terminal import escape_controls

_LONGEST_LINE, _MOST_HELD = 2000, 50  # Past so many characters or lines, what is redrawn is cut short.
# HTML is left out, since rich would drop the <T> of List<T>.
_PARSER = MarkdownIt("zero").enable(["backticks", "emphasis", "escape", "link", "strikethrough", "table"])
_FENCE = re.compile(r"\s*(?:(?:[-*+]|\d+[.)]) +)?(`{3,}|~{3,})\s*([^`\s]*)[^`]*")
_RULE = re.compile(r"\s*([-*_])(?: *\1){2,} *")
_PROSE = re.compile(r"(?P<margin> *(?:> *)*)(?:(?P<heading>#{1,6}) +|(?P<mark>[-*+]|\d{1,9}[.)]) +)?(?P<text>.*)", re.S)
_CELL_BORDER = re.compile(r"(?<!\\)\|")


class MarkdownStream:
    """It keeps the model's line breaks. Only a table, or a string in code, needs more than one line to be drawn."""

    def __init__(self, console: Console) -> None:
        self._console, self._line = console, ""
        self._fence, self._lexer = "", None
        self._held: list[str] = []  # These are the lines of an open table, or of an open string or comment in code.
        self._is_empty, self._owes_gap = True, False

    def push(self, text: str) -> list[Text]:
        """Returns the rows that will not change any more."""
        *lines, self._line = [
            piece for line in (self._line + escape_controls(text)).split("\n") for piece in _pieces(line)
        ]
        return [row for line in lines for row in self._take(line.expandtabs(4))]

    def open_rows(self) -> list[Text]:
        """Returns the rows that would follow if the text ended here."""
        ending = MarkdownStream(self._console)
        vars(ending).update(vars(self), _held=[*self._held])
        return (ending.push("\n") if self._line else []) + ending._end_table()

    def _take(self, line: str) -> list[Text]:
        if self._fence:
            return self._code(line)
        if line.lstrip().startswith("|"):
            head = self._held[:2]
            rows = self._end_table() if len(self._held) == _MOST_HELD else []
            self._held = [*(self._held or (head if _table(head) else [])), line]
            return rows
        rows = self._end_table()
        if not line.strip():
            self._owes_gap = not self._is_empty
            return rows
        if fence := _FENCE.fullmatch(line):
            self._fence, self._lexer = fence[1], Syntax("", fence[2][:40]).lexer if fence[2] else None
            return rows + self._after_gap(self._rule(fence[2]))
        return rows + self._after_gap(self._prose(line))

    def _after_gap(self, rows: list[Text]) -> list[Text]:
        gap, self._owes_gap, self._is_empty = [Text()] * self._owes_gap, False, False
        return gap + rows

    def _code(self, line: str) -> list[Text]:
        if line.strip().startswith(self._fence) and not line.strip().strip(self._fence[0]):
            self._fence, self._held = "", []
            return self._rule()
        text = Text(line)
        if self._lexer:
            code = "".join(f"{each}\n" for each in [*self._held, line])
            text = Syntax("", self._lexer, theme="ansi_dark").highlight(code).split(allow_blank=True)[len(self._held)]
            *_, (kind, _) = self._lexer.get_tokens(code)
            goes_on = re.search("String|Multiline", str(kind)) and len(self._held) < _MOST_HELD
            self._held = [*self._held, line] if goes_on else []
        return list(text.wrap(self._console, self._console.width - 1, overflow="fold"))

    def _prose(self, line: str) -> list[Text]:
        if _RULE.fullmatch(line):
            return self._rule()
        parts = _PROSE.fullmatch(line)
        assert parts
        margin = parts["margin"].replace(">", "│")[: self._console.width // 3]
        mark = f"{parts['mark'] if parts['mark'][0].isdigit() else '•'} " if parts["mark"] else ""
        style = "bold underline" if parts["heading"] in ("#", "##") else "bold" if parts["heading"] else "none"
        rows = rows_of(self._console, _Markdown(parts["text"], style), len(margin + mark)) or [Text()]
        return [Text(margin + (" " * len(mark) if number else mark)) + row for number, row in enumerate(rows)]

    def _end_table(self) -> list[Text]:
        if self._fence or not self._held:
            return []
        lines, self._held = self._held, []
        if table := _table(lines):
            return self._after_gap([row for row in rows_of(self._console, table) if row])
        return self._after_gap([row for line in lines for row in self._prose(line)])

    def _rule(self, title: str = "") -> list[Text]:
        return rows_of(self._console, Rule(Text(title, "dim") if title else "", style="dim", align="left"))


class _FoldingTable(TableElement):
    """rich would cut a long word short."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            for column in table.columns:
                column.overflow = "fold"
            yield table


class _Markdown(Markdown):
    elements: ClassVar[dict[str, Any]] = Markdown.elements | {"table_open": _FoldingTable}

    def __init__(self, text: str, style: str = "none") -> None:
        super().__init__("", style=style, hyperlinks=False)
        self.parsed = _PARSER.parse(text)


def _table(lines: list[str]) -> _Markdown | None:
    """Returns None unless the lines are one table, none of whose cells would be dropped."""
    cells = [len(_CELL_BORDER.findall(line.strip().removesuffix("|"))) for line in lines]
    table = _Markdown("\n".join(line.strip() for line in lines))
    is_whole = bool(table.parsed) and (table.parsed[0].type, table.parsed[-1].type) == ("table_open", "table_close")
    return table if is_whole and max(cells) == cells[0] else None


def _pieces(line: str) -> Iterator[str]:
    start = 0
    while len(line) - start > _LONGEST_LINE:
        end = line.rfind(" ", start + _LONGEST_LINE // 2, start + _LONGEST_LINE) + 1 or start + _LONGEST_LINE
        yield line[start:end]
        start = end
    yield line[start:]
