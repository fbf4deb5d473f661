"""Requests, from the config or from a file of prompts."""

import difflib
import itertools
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from strata.errors import StrataError
from strata.pack.chat import Message
from strata.pack.pack import Pack
from strata.pack.synthetic.script import Script, is_synthetic, script_of
from strata.pack.tokenizer import Tokenizer
from strata.paths import user_path
from strata.runner.config.prompts.entries import KEYS, MAX_REQUEST_BYTES, MAX_REQUESTS, Unreadable, warn_of_unused
from strata.runner.config.prompts.fields import content_of, fields_of
from strata.runner.config.prompts.files import read_entries

_log = logging.getLogger(__name__)
_ROLES = {"system", "developer", "user", "assistant", "tool"}
# What text costs in a large multilingual vocabulary, and what a chat template adds to a message or to the reply.
_BYTES_PER_TOKEN, _TOKENS_PER_TURN = 4, 5


@dataclass(frozen=True)
class Request:
    """One of the three contents is set."""

    name: str
    messages: list[Message] | None = None
    text: str | None = None
    ids: list[int] | None = None

    def encode(self, tokenizer: Tokenizer) -> list[int]:
        if self.messages is not None:
            return tokenizer.encode_chat(self.messages)
        return self.ids if self.ids is not None else tokenizer.encode(self.text or "")

    def stand_in(self, script: Script, index: int, requests: int) -> list[int]:
        """For the synthetic model: about as many ids as the real one would get, on a topic of the request's own."""
        if self.ids is not None:
            return self.ids
        content = self.text or "".join(message["content"] for message in self.messages or [])
        turns = len(self.messages) + 1 if self.messages else 0
        length = -(-len(content.encode()) // _BYTES_PER_TOKEN) + turns * _TOKENS_PER_TURN
        return script.prompt(index, requests, length, content)


def encode_requests(requests: list[Request], pack: Pack) -> dict[str, list[int]]:
    """Prompt ids by name."""
    if is_synthetic(pack):
        script = script_of(pack)
        return {request.name: request.stand_in(script, i, len(requests)) for i, request in enumerate(requests)}
    return {request.name: request.encode(pack.tokenizer) for request in requests}


def read_requests(workload: dict[str, Any]) -> list[Request]:
    requests: dict[str, Request] = {}
    unused: set[str] = set()
    for where, entry in _entries(workload):
        try:
            fields = fields_of(entry)
            _refuse_misspelt_system(fields.keys() - KEYS - unused)
            # Released sweeps have recorded a null name as "None".
            is_none = isinstance(entry, dict) and entry.get("name", "") is None and "None" not in requests
            request = _request(fields, "None" if is_none else f"request-{len(requests) + 1}")
        except (ValueError, RecursionError) as error:
            raise StrataError(f"{where}: {error}.") from error
        if request.name in requests:
            raise StrataError(
                f"{where}: there are 2 requests named {request.name!r:.60}. Figures are kept by name, so rename one."
            )
        requests[request.name] = request
        unused |= fields.keys() - KEYS
    if not requests:
        raise StrataError(f"{workload['path'] or 'workload.requests'} holds no request.")
    warn_of_unused(unused)
    _warn_of_odd_turns([request.messages for request in requests.values() if request.messages])
    return list(requests.values())


def _entries(workload: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each with its place, for a message."""
    if not workload["path"]:
        yield from ((f"workload.requests[{index}]", entry) for index, entry in enumerate(workload["requests"]))
        return
    path = user_path(workload["path"])
    try:
        entries = list(itertools.islice(read_entries(path), MAX_REQUESTS + 1))
    except Unreadable as error:
        raise StrataError(f"{path}, {error}.") from error
    if len(entries) > MAX_REQUESTS:
        raise StrataError(f"{path} is over the limit of {MAX_REQUESTS:,} requests. Use a part of it.")
    yield from ((f"{path}, line {line}", entry) for line, entry in entries)


def _refuse_misspelt_system(unknown: set[str]) -> None:
    """Other unknown keys change no prompt."""
    for key in unknown:
        if difflib.get_close_matches(key[:9], ["system"], cutoff=0.8):
            raise ValueError(f"the key {key!r:.40} is unknown. Call it 'system', or leave it out")


def _warn_of_odd_turns(conversations: list[list[Message]]) -> None:
    if odd := {message["role"] for messages in conversations for message in messages} - _ROLES:
        _log.warning(
            f"The role {min(odd)!r:.40} goes to the chat template as it is. The usual are system, user and assistant."
        )
    if any(messages[-1]["role"] == "assistant" for messages in conversations):
        _log.warning("A conversation ends with the assistant's turn, so the model begins another after it.")


def _request(fields: dict[str, Any], default_name: str) -> Request:
    request = Request(str(fields.get("name", default_name)), **content_of(fields))
    try:
        size = len(json.dumps(vars(request), ensure_ascii=False).encode())
    except UnicodeError as error:
        raise ValueError("it holds half of a UTF-16 surrogate pair, which is no character") from error
    if size > MAX_REQUEST_BYTES:
        raise ValueError(f"this request is over the limit of {MAX_REQUEST_BYTES >> 20} MiB. Shorten it")
    return request
