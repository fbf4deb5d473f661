"""Reads requests from the config or from a file of prompts, and tokenises them."""

import difflib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from strata.chat.conversation import encode_conversation, refuse_huge
from strata.chat.openai_shapes import ChatBody
from strata.chat.rendering import Renderer
from strata.chat.request import ChatRequest
from strata.errors import StrataError
from strata.pack.chat import Message
from strata.pack.pack import Pack
from strata.pack.synthetic.script import Script, is_synthetic, script_of
from strata.pack.tokenizer import Tokenizer
from strata.planner.config import MAX_CONTEXT
from strata.platform.paths import user_path
from strata.runner.workload.entries import (
    KEYS,
    MAX_REQUEST_BYTES,
    MAX_REQUESTS,
    MAX_TURN_BYTES,
    TEMPLATE_KEYS,
    TOO_LARGE,
    TOO_MANY,
    TURN_KEYS,
    Unreadable,
    warn_of_unused,
)
from strata.runner.workload.fields import content_of, fields_of
from strata.runner.workload.files import read_entries
from strata.serve.recording import FORMAT, check_format

# Text costs about this in a large multilingual vocabulary, and a chat template adds so much to each turn.
_BYTES_PER_TOKEN, TOKENS_PER_TURN = 4, 5


@dataclass(frozen=True)
class Request:
    """One of the three contents is set."""

    name: str
    messages: list[Message] | None = None
    text: str | None = None
    ids: list[int] | None = None
    tools: list[Any] | None = None  # With them, the messages are rendered as a server would.
    is_turn: bool = False  # It belongs to a conversation, and so does a workload with one of these.
    follows: str | None = None  # Its messages begin with those of the request of that name.
    reply_tokens: int | None = None
    template: dict[str, Any] = field(default_factory=dict)  # It has a turn's TEMPLATE_KEYS.

    @property
    def size(self) -> int:
        """Returns a guess at its tokens, which costs no tokenising."""
        if self.ids is not None:
            return len(self.ids)
        turns = len(self.messages) + 1 if self.messages else 0
        return guess_tokens(self._content) + turns * TOKENS_PER_TURN

    @property
    def _content(self) -> str:
        tools = json.dumps(self.tools, default=str) if self.tools else ""
        return self.text or tools + "".join(message["content"] for message in self.messages or [])

    @property
    def body(self) -> dict[str, Any]:
        """Returns what OpenAI's chat completions, or else its completions, take for it."""
        if self.messages is None:
            return {"prompt": self.text if self.ids is None else self.ids}
        body = {"messages": self.messages, **self.template} | ({"tools": self.tools} if self.tools else {})
        if body.get("continue_final_message"):  # Other servers refuse it beside their default.
            body["add_generation_prompt"] = False
        return dict(json.loads(json.dumps(body, default=str)))

    def as_chat(self) -> ChatRequest:
        return ChatBody.read(json.dumps(self.body).encode()).request()

    def encode(self, tokenizer: Tokenizer, context: int) -> list[int]:
        if self.tools:
            return Renderer(tokenizer).prompt(self.as_chat(), context).ids
        if self.messages is not None:
            return encode_conversation(self.messages, tokenizer, context)
        refuse_huge(text := self.text or "", tokenizer, context)
        return self.ids if self.ids is not None else tokenizer.encode_prompt(text)

    def stand_in(self, script: Script, index: int, requests: int) -> list[int]:
        """Returns about as many ids of the synthetic model as the real one would get, on a topic of their own."""
        return self.ids if self.ids is not None else script.prompt(index, requests, self.size, self._content)


def guess_tokens(text: str) -> int:
    return -(-len(text.encode()) // _BYTES_PER_TOKEN)


def encode_requests(
    requests: list[Request], pack: Pack, context: int = MAX_CONTEXT, check: Callable[[list[int]], object] = len
) -> dict[str, list[int]]:
    """Returns the prompts' ids by name. `check` sees the longest first, so that it can refuse before much is done."""
    script, prompts = script_of(pack) if is_synthetic(pack) else None, {}
    for index, request in sorted(enumerate(requests), key=lambda each: -each[1].size):
        try:
            ids = request.stand_in(script, index, len(requests)) if script else request.encode(pack.tokenizer, context)
            check(ids)
        except StrataError as error:
            raise StrataError(f"Request {request.name}: {error}") from error
        prompts[request.name] = ids
    return {request.name: prompts[request.name] for request in requests}


def of_length(prompts: dict[str, list[int]], length: int, pack: Pack) -> dict[str, list[int]]:
    """Each prompt keeps its end, and is repeated if it is too short. The synthetic model gets more script instead."""
    if is_synthetic(pack):
        script = script_of(pack)
        return {name: script.prompt(index, len(prompts), length, name) for index, name in enumerate(prompts)}
    for name in (name for name, ids in prompts.items() if not ids):
        raise StrataError(f"Request {name} is empty, so workload.prompt_tokens has nothing to repeat.")
    return {name: np.resize(ids[::-1], length)[::-1].tolist() for name, ids in prompts.items()}


def read_requests(workload: dict[str, Any]) -> list[Request]:
    requests: dict[str, Request] = {}
    unused, turn_bytes = set[str](), 0
    for where, entry in itertools.islice(_entries(workload), workload.get("limit")):
        try:
            fields = fields_of(entry)
            # Released sweeps have recorded a null name as "None".
            is_none = isinstance(entry, dict) and entry.get("name", "") is None and "None" not in requests
            request = _request(fields, "None" if is_none else f"request-{len(requests) + 1}")
            if "follows" in fields or "reply_tokens" in fields:
                request = _as_turn(request, fields, requests)
                fields = {key: value for key, value in fields.items() if key not in TURN_KEYS}
                if (turn_bytes := turn_bytes + _check_size(vars(request))) > MAX_TURN_BYTES:
                    raise ValueError(
                        f"the turns, each with its earlier messages, are over the limit of {MAX_TURN_BYTES >> 20} MiB. "
                        f"Set workload.limit={len(requests)} or less"
                    )
            _refuse_misspelt_system(fields.keys() - KEYS - unused)
        except (ValueError, RecursionError) as error:
            raise StrataError(f"{where}: {error}.") from error
        if request.name in requests:
            raise StrataError(
                f"{where}: there are 2 requests named {request.name!r:.60}. Figures are kept by name, so rename one."
            )
        requests[request.name] = request
        unused |= fields.keys() - KEYS - ({"tools"} if request.tools else set())
    if not requests:
        raise StrataError(f"{workload['path'] or 'workload.requests'} holds no request.")
    warn_of_unused(unused)
    return list(requests.values())


def _entries(workload: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields each with its place, for a message."""
    if not workload["path"]:
        yield from ((f"workload.requests[{index}]", entry) for index, entry in enumerate(workload["requests"]))
        return
    path = user_path(workload["path"])
    try:
        entries = list(itertools.islice(read_entries(path), MAX_REQUESTS + 1))
    except Unreadable as error:
        raise StrataError(f"{path}, {error}.") from error
    if len(entries) > MAX_REQUESTS:
        raise StrataError(f"{path}, line {entries[-1].line}: {TOO_MANY}.")
    yield from ((f"{path}, line {line}", entry) for line, entry in entries)


def _refuse_misspelt_system(unknown: set[str]) -> None:
    """Other unknown keys change no prompt."""
    for key in unknown:
        if difflib.get_close_matches(key[:9], ["system"], cutoff=0.8):
            raise ValueError(f"the key {key!r:.40} is unknown. Call it 'system', or leave it out")


def _request(fields: dict[str, Any], default_name: str) -> Request:
    _check_size([fields[key] for key in KEYS if key in fields])  # Millions of ids or turns would be slow to look at.
    request = Request(str(fields.get("name", default_name)), **content_of(fields))
    _check_size(vars(request))
    return request


def _as_turn(request: Request, fields: dict[str, Any], earlier: dict[str, Request]) -> Request:
    """Puts the messages of the turn that it follows before its own. It keeps that turn's tools, unless it has some."""
    check_format(fields.get("format", FORMAT))
    count = fields.get("reply_tokens")
    if count is not None and not (re.fullmatch(r"[0-9]{1,8}", str(count)) and int(count)):
        raise ValueError(f"reply_tokens is {count!r:.40}; it must be a whole number of 1 or more")
    template = {key: fields[key] for key in TEMPLATE_KEYS if key in fields}
    request = replace(request, is_turn=True, reply_tokens=count and int(count), template=template)
    if "follows" not in fields:
        return request
    if (before := earlier.get(str(fields["follows"]))) is None:
        raise ValueError(
            f"it follows {fields['follows']!r:.60}, and no earlier request has that name. "
            "A turn holds only its new messages, so keep the turns that it follows, or remove it too"
        )
    if not (before.messages and request.messages):
        raise ValueError("only messages can follow messages. Give text and ids in full")
    messages, tools = before.messages + request.messages, request.tools or before.tools
    return replace(request, messages=messages, tools=tools, template=before.template | template, follows=before.name)


def _check_size(value: Any) -> int:
    try:
        size = len(json.dumps(value, ensure_ascii=False, default=str).encode())
    except UnicodeError as error:
        raise ValueError("it holds half of a UTF-16 surrogate pair, which is no character") from error
    if size > MAX_REQUEST_BYTES:
        raise ValueError(TOO_LARGE)
    return size
