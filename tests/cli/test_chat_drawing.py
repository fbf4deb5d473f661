"""What a streamed answer leaves on the screen."""

import io
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from strata.chat.request import TextRequest
from strata.chat.responder import Responder
from strata.cli import chat_markdown
from strata.cli.chat_display import show_rendered
from strata.cli.chat_markdown import MarkdownStream
from strata.cli.chat_screen import Screen
from tests.chat.scripted import ScriptedEngine

WIDTH, HEIGHT = 40, 8
STYLE = re.compile(r"\x1b\[[\d;]*m")
ANSWER = '''

# Title
Some **bold**, List<T>,
and [a link](http://a.b).


9. a numbered item that is too long for one row
   - 日本語
> quoted

| key | value |
|---|---|
| a | `b` |

```python
"""A string
# not **bold**
"""
```
End'''
DRAWN = f'''\
Title
Some bold, List<T>,
and a link (http://a.b).

9. a numbered item that is too long for
   one row
   • 日本語
│ quoted

 key  value
 ──────────
 a    b

python {"─" * 32}
"""A string
# not **bold**
"""
{"─" * 39}
End'''


class Terminal(io.StringIO):
    """It knows only the sequences that the chat may send, and cannot reach a row that has scrolled away."""

    def isatty(self):
        return True

    def rows(self, width=WIDTH):
        rows, at = [], 0
        for up, erase, row in re.findall(r"\x1b\[(\d+)A|(\x1b\[J)|(.*?)(?:\x1b\[K)?\n", STYLE.sub("", self.getvalue())):
            if up:
                at -= int(up)
                assert max(len(rows) - HEIGHT + 1, 0) <= at
            elif erase:
                del rows[at:]
            else:
                assert cell_len(row) < width and not re.search(r"[\x00-\x1f\x7f-\x9f\u202e]", row)
                rows[at : at + 1], at = [row], at + 1
        return rows


def streamed(pieces, term="xterm"):
    screen, terminal = Screen(), Terminal()
    screen.console = Console(file=terminal, width=WIDTH, height=HEIGHT, _environ={"TERM": term})
    stream = MarkdownStream(screen.console)
    for piece in pieces:
        screen.draw(stream.push(piece), stream.open_rows())
    screen.draw(stream.open_rows(), [])
    return terminal


def test_markdown_is_rendered_while_it_comes():
    terminal = streamed(ANSWER)
    assert terminal.rows() == DRAWN.splitlines()
    output = terminal.getvalue()
    assert "\x1b[1mbold\x1b[0m" in output and "Some **bo\x1b[K" in output
    assert len({re.search(rf"(\x1b\[\d+m){text}", output)[1] for text in ("A string", "# not")}) == 1


def test_a_dumb_terminal_gets_only_finished_rows():
    assert streamed(ANSWER, "dumb").getvalue() == f"{DRAWN}\n"


MARKS = [
    *"\n\n\n *_`|#>-[]()<\\\t\r\x1b\x07\x9b\u202e語",
    "```",
    "|-|\n",
    "1. ",
    "&#27;",
    "&#x202e;",
    "\x1b[2J",
    "](%1B)",
]


@given(st.lists(st.sampled_from(MARKS) | st.just("word"), max_size=60))
def test_any_text_stays_text_and_is_drawn_alike_however_it_is_cut(pieces):
    rows = streamed(pieces).rows()
    assert rows == streamed(["".join(pieces)]).rows()


@pytest.mark.parametrize(
    ("head", "line"),
    [("", "{} "), ("", "- {}\n"), ('```python\n"""', "{}\n"), ("|a|\n|-|\n", "|{}|\n"), ("|a|\n|-|\n", "|x|{}|\n")],
)
def test_a_long_block_loses_no_word_and_is_never_rendered_whole(monkeypatch, head, line):
    monkeypatch.setattr(chat_markdown, "_LONGEST_LINE", 200)
    monkeypatch.setattr(chat_markdown, "_MOST_HELD", 12)
    sizes = []
    for owner, name in [(chat_markdown._Markdown, "__init__"), (chat_markdown.Syntax, "highlight")]:
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda self, text, *a, f=original: sizes.append(len(text)) or f(self, text, *a)
        )
    words = [f"w{number:05}" for number in random.Random(1).sample(range(99999), 100)]
    rows = streamed([head, *map(line.format, words)]).rows()
    assert re.findall(r"w\d+", "\n".join(rows)) == words and max(sizes) <= 200


def test_a_long_prompt_gets_a_bar_that_the_answer_replaces():
    screen, terminal = Screen(), Terminal()
    screen.console = Console(file=terminal, width=WIDTH * 2, height=HEIGHT, _environ={"TERM": "xterm"})

    def never_stop():
        if re.search(r"Reading the prompt ━+ 1,019/1,019", STYLE.sub("", terminal.getvalue())):
            engine.gate.set()

    with ScriptedEngine() as engine:
        engine.gate.clear()
        show_rendered(Responder(engine).start(TextRequest([9] * 1019)), screen, never_stop)
    assert terminal.rows(WIDTH * 2) == ["Hello."]
