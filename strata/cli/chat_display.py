"""Shows a reply while it comes: rendered on a terminal, or as plain text."""

import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from itertools import groupby

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.text import Text as Row

from strata.chat.events import Answer, Event, Finish, Reading, Reasoning, Text, Usage, gather
from strata.chat.responder import Reply
from strata.cli.chat_screen import Screen, rows_of
from strata.platform.terminal import escape_controls, output_is_lost

_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 0.5
_REST = 30  # Drawing holds up the engine's Python, so a pause is this many times as long as the drawing before it.
_LONG_PROMPT = 256  # Fewer new tokens get no bar.


def show_rendered(reply: Reply, screen: Screen, is_stopped: Callable[[], bool]) -> Answer:
    from strata.cli.chat_markdown import MarkdownStream  # It is slow to import, and a plain answer has no use for it.

    seen, stream, kind = list[Event](), MarkdownStream(screen.console), None

    def styled(rows: list[Row]) -> list[Row]:
        for row in rows if kind is Reasoning else ():
            row.stylize("dim")
        return rows

    with closing(_batches(reply, is_stopped)) as batches:
        try:
            for batch in filter(None, batches):
                seen += batch
                done: list[Row] = []
                for now, events in groupby((event for event in batch if isinstance(event, Reasoning | Text)), type):
                    if kind not in (None, now):
                        done += [*styled(stream.open_rows()), Row()]
                        stream = MarkdownStream(screen.console)
                    kind = now
                    done += styled(stream.push("".join(event.text for event in events)))
                screen.draw(done, styled(stream.open_rows()) + _bar(screen.console, batch[-1]))
        finally:
            screen.draw(styled(stream.open_rows()), [])
    return gather(seen)


def show_plain(reply: Reply) -> Finish:
    """Standard output gets the answer alone. Until that begins, a terminal on standard error shows the progress."""
    status, seen, last = Screen(stderr=True), list[Event](), ""
    with closing(_batches(reply, output_is_lost)) as batches:
        try:
            for batch in filter(None, batches):
                seen += batch
                text = escape_controls("".join(event.text for event in batch if isinstance(event, Text)))
                thinking = [Row("Thinking", "dim")] * isinstance(batch[-1], Reasoning)
                status.draw([], [] if text or last else thinking + _bar(status.console, batch[-1]))
                print(text, end="", flush=True)
                last = text or last
        finally:
            status.draw([], [])
            print(end="\n" * (last[-1:] not in ("", "\n")), flush=True)
    return gather(seen).finish


def speed_line(usage: Usage, context: int) -> str:
    read = usage.prompt_tokens - usage.reused_tokens
    answer = f"{usage.completion_tokens:,} tokens{_rate(usage.completion_tokens - 1, usage.decode_seconds)}"
    prompt = f"{usage.reused_tokens:,} reused, {read:,} read{_rate(read, usage.prompt_seconds)}"
    return f"{answer}; prompt: {prompt}; context {(usage.prompt_tokens + usage.completion_tokens) / context:.0%}"


def cut_note(finish: Finish, context: int) -> str | None:
    if finish.reason != "length":
        return None
    if finish.usage.prompt_tokens + finish.usage.completion_tokens < context:
        return f"The answer was cut after {finish.usage.completion_tokens:,} tokens. Raise --max-tokens for more."
    return f"The answer was cut, since the context of {context:,} tokens is full. kv.max_context sets a larger one."


def _rate(tokens: int, seconds: float) -> str:
    rate = tokens / seconds if seconds else 0
    return f" at {rate:,.{int(rate < 100)}f} tok/s" if rate > 0 else ""


def _bar(console: Console, last: Event) -> list[Row]:
    if not isinstance(last, Reading) or last.total - last.reused < _LONG_PROMPT:
        return []
    bar = rows_of(console, ProgressBar(last.total, last.position, width=24))
    row = Row(" ").join([Row("Reading the prompt", "dim"), *bar, Row(f"{last.position:,}/{last.total:,}", "dim")])
    row.truncate(console.width - 1)
    return [row]


def _batches(reply: Reply, is_stopped: Callable[[], bool]) -> Generator[list[Event], None, None]:
    """Yields the events that have come since the last time. Closing it cancels the reply."""
    events, pause_s = deque[Event](), _PAUSE_S

    def read() -> None:
        for event in reply:
            events.append(event)

    with ThreadPoolExecutor(1) as pool:
        try:
            reading, has_ended = pool.submit(read), False
            while not has_ended:
                has_ended, start = bool(wait([reading], pause_s).done), time.thread_time()
                if is_stopped():
                    reply.cancel()
                yield [events.popleft() for _ in range(len(events))]
                pause_s = min(max(_REST * (time.thread_time() - start), _PAUSE_S), _LONGEST_PAUSE_S)
            reading.result()
        finally:
            reply.cancel()
