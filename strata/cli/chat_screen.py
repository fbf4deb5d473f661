"""Draws rows of styled text on a terminal, and redraws those that are still changing."""

from rich.console import Console, RenderableType
from rich.text import Text
from rich.theme import Theme

from strata.platform.terminal import escape_controls

_THEME = Theme({"markdown.code": "cyan"})  # rich's own has a black background, also on a light terminal.


class Screen:
    """Rows that are done scroll away. The open ones below them are overwritten, from the first that has changed."""

    def __init__(self, stderr: bool = False) -> None:
        self.console, self._open = Console(stderr=stderr, theme=_THEME, highlight=False), list[str]()

    def draw(self, done: list[Text], open_rows: list[Text]) -> None:
        can_redraw = self.console.file.isatty() and not self.console.is_dumb_terminal
        within_reach = open_rows[-max(self.console.height - 2, 1) :] if can_redraw else []
        old, new = self._open, [self._styled(row) for row in done + within_reach]
        same = next((at for at, row in enumerate(old) if new[at : at + 1] != [row]), len(old))
        if stale := len(old) - same:  # Nothing is erased before it is rewritten, so nothing flickers.
            output = f"\x1b[{stale}A" + "".join(f"{row}\x1b[K\n" for row in new[same:]) + "\x1b[J"
        else:
            output = "".join(f"{row}\n" for row in new[same:])
        self.console.file.write(output)
        self._open = new[len(done) :]

    def note(self, text: str, style: str = "dim") -> None:
        self.draw(rows_of(self.console, Text(escape_controls(text), style)), [])

    def _styled(self, row: Text) -> str:
        with self.console.capture() as capture:
            self.console.print(row, end="", soft_wrap=True)
        return capture.get()


def rows_of(console: Console, renderable: RenderableType, indent: int = 0) -> list[Text]:
    """No row reaches the last column, where terminals differ in where they leave the cursor."""
    lines = console.render_lines(
        renderable, console.options.update_width(max(console.width - 1 - indent, 2)), pad=False
    )
    rows = [Text.assemble(*((segment.text, segment.style or "") for segment in line)) for line in lines]
    for row in rows:
        row.rstrip()
    return rows
