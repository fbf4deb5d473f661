"""Turns the engine's tokens into a reply's events, on the reader's thread."""

import codecs
import logging
import weakref
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from strata.chat.events import CallStart, Event, Finish, Logprob, Reading, Text, Usage
from strata.chat.parsing.parser import Part, Verbatim
from strata.chat.parsing.stops import Stops
from strata.chat.prompt import Prompt
from strata.chat.request import ChatRequest, Options, TextRequest
from strata.engine.request import Activity, Done, Progress, Stream, Tokens
from strata.engine.scores import Score
from strata.pack.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
_TRIVIAL_START = 16  # Prompts that have nothing to do with each other may share this many of a template's tokens.


class Reply:
    """It is read once. A reader that leaves early, or drops it unread, cancels the request."""

    def __init__(
        self,
        stream: Stream,
        request: ChatRequest | TextRequest,
        options: Options,
        prompt: Prompt,
        tokenizer: Tokenizer,
        parser: Verbatim,
    ) -> None:
        self.prompt_tokens, self.options = len(prompt.ids), options  # The options have their defaults filled in.
        self._stream, self._request, self._prompt = stream, request, prompt
        self._tokenizer, self._parser, self._stops = tokenizer, parser, Stops([*filter(None, options.stop)])
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._prompt_scores: list[Score] = []
        self._logprobs: list[Logprob] = []  # They are of the tokens whose text is still held back.
        self._reused = self._tokens = self._reasoning_tokens = self._calls = 0
        self._prompt_s = self._decode_s = 0.0
        self._most_calls = 1 if isinstance(request, ChatRequest) and not request.parallel_tool_calls else None
        self._is_cancelled = self._is_complete = self._has_begun = False
        weakref.finalize(self, stream.cancel)

    @property
    def activity(self) -> Activity:
        return self._stream.activity

    def cancel(self) -> None:
        """Any thread may call it. The reader does not wait for the engine."""
        self._is_cancelled = True
        self._stream.cancel()
        self._stream.events.put(Done("cancel", {}, {}))

    def __iter__(self) -> Iterator[Event]:
        reason = "cancel"
        try:
            for event in self._stream:
                if self._is_cancelled:
                    break
                if isinstance(event, Progress):
                    yield self._reading(event)
                elif isinstance(event, Tokens):
                    yield from self._read(event)
                if isinstance(event, Done) or self._is_complete:
                    reason = event.reason if isinstance(event, Done) else "stop"
                    break
        finally:
            self._stream.cancel()
        yield from self._finish(reason)

    def _reading(self, progress: Progress) -> Reading:
        if not self._has_begun and (at := progress.parted or 0) >= _TRIVIAL_START:
            _log.info(
                f"The prompt parted from the cache at token {at:,} of {self.prompt_tokens:,}, "
                f"{self._prompt.place_of(at)}. {progress.reused:,} tokens are reused."
            )
        self._has_begun, self._reused, self._prompt_s = True, progress.reused, progress.seconds
        self._prompt_scores += progress.scores
        return Reading(progress.position, self.prompt_tokens, progress.reused)

    def _read(self, event: Tokens) -> Iterator[Event]:
        if self._tokens:
            self._decode_s += event.seconds
        else:
            self._prompt_s = event.seconds
            if isinstance(self._request, TextRequest) and self._request.echo:
                yield self._echo()
        if self.options.max_tokens == 0:  # The engine makes a token in any case.
            return
        parser, is_raw = self._parser, isinstance(self._request, TextRequest)
        for id, score in zip_longest(event.ids, event.scores):
            was_reasoning, symbol = parser.is_reasoning, parser.symbols.get(id)
            piece = b"" if symbol else self._tokenizer.bytes_of(id)
            parts = parser.push(self._decoder.decode(piece, final=bool(symbol)) + (symbol or ""))
            self._tokens += 1
            self._reasoning_tokens += was_reasoning or parser.is_reasoning
            if score and (is_raw or (piece or symbol)):  # Evaluations count on a raw answer's end token.
                self._logprobs.append(self._logprob(id, score))
            yield from self._pass_on(parts)
            if not (is_raw or parser.is_in_text):
                self._logprobs = []
            if self._is_complete:
                return

    def _pass_on(self, parts: Sequence[Part]) -> Iterator[Event]:
        for part in parts:
            if self._is_complete:
                return
            if isinstance(part, Text):
                yield from self._text(self._stops.push(part.text))
                self._is_complete = self._stops.found is not None
                continue
            yield from self._text(self._stops.flush())
            self._logprobs = []
            if isinstance(part, CallStart):
                if self._calls == self._most_calls:
                    self._is_complete = True
                    return
                self._calls += 1
            yield part

    def _text(self, text: str) -> Iterator[Text]:
        if text:
            logprobs, self._logprobs = self._logprobs, []
            yield Text(text, logprobs or ())

    def _finish(self, reason: str) -> Iterator[Event]:
        if reason != "cancel" and self.options.max_tokens == 0:
            reason = "length"
        parser = self._parser
        if not self._is_complete:
            yield from self._pass_on(parser.push(self._decoder.decode(b"", True)) + parser.finish(reason != "stop"))
        yield from self._text(self._stops.flush())
        if self._logprobs and isinstance(self._request, TextRequest):
            yield Text("", self._logprobs)
        usage = Usage(
            self.prompt_tokens, self._reused, self._tokens, self._reasoning_tokens, self._prompt_s, self._decode_s
        )
        if reason == "cancel":
            yield Finish("cancel", usage)
        elif reason == "length" and not self._is_complete:
            yield Finish("length", usage)
        else:
            yield Finish("tool_calls" if self._calls else "stop", usage, self._stops.found)

    def _echo(self) -> Text:
        ids = self._prompt.ids
        text = b"".join(map(self._tokenizer.spelling_of, ids)).decode(errors="replace")
        if self.options.top_logprobs is None:
            return Text(text)
        first = Logprob(ids[0], self._tokenizer.spelling_of(ids[0]), None)
        return Text(text, [first, *map(self._logprob, ids[1:], self._prompt_scores)])

    def _logprob(self, id: int, score: Score) -> Logprob:
        spell = self._tokenizer.spelling_of
        return Logprob(
            id, spell(id), score.logprob, [Logprob(other, spell(other), value) for other, value in score.top]
        )
