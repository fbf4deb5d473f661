"""Requests, from the config or from a JSON Lines file."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strata.errors import StrataError
from strata.pack.chat import Message
from strata.pack.pack import Pack
from strata.pack.synthetic.script import Script, is_synthetic, script_of
from strata.pack.tokenizer import Tokenizer
from strata.paths import user_path

_KINDS = ("prompt", "messages", "text", "ids")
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
    if workload["path"]:
        source, entries = workload["path"], _read_lines(user_path(workload["path"]))
    else:
        source = "workload.requests"
        entries = [(f"{source}[{index}]", entry) for index, entry in enumerate(workload["requests"])]
    if not entries:
        raise StrataError(f"{source} holds no request.")
    requests = []
    for number, (where, entry) in enumerate(entries, 1):
        try:
            requests.append(_request(entry, f"request-{number}"))
        except ValueError as error:
            raise StrataError(f"{where}: {error}.") from error
    name, count = Counter(request.name for request in requests).most_common(1)[0]
    if count > 1:
        raise StrataError(f"{source} has {count} requests named {name!r}. Figures are kept by name, so rename them.")
    return requests


def _read_lines(path: Path) -> list[tuple[str, Any]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")  # splitlines would cut at U+2028 in a prompt
    except OSError as error:
        raise StrataError(f"Cannot read workload.path {path.absolute()}: {error.strerror}.") from error
    except UnicodeError as error:
        raise StrataError(f"workload.path {path} is not UTF-8. Save it as UTF-8.") from error
    entries = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                entries.append((f"{path}, line {number}", json.loads(line)))
        except ValueError as error:
            raise StrataError(
                f'{path}, line {number} is not JSON. A request looks like {{"prompt": "Hello"}}.'
            ) from error
    return entries


def _request(entry: Any, default_name: str) -> Request:
    if not isinstance(entry, dict) or len(kinds := [kind for kind in _KINDS if kind in entry]) != 1:
        raise ValueError(f"a request is an object with exactly one of {', '.join(_KINDS)}")
    [kind] = kinds
    if extra := entry.keys() - {"name", kind, *(["system"] if kind == "prompt" else [])}:
        raise ValueError(f"the key {min(extra)!r} has no meaning beside {kind!r}")
    try:
        json.dumps(entry, ensure_ascii=False).encode()
    except UnicodeError as error:
        raise ValueError("it holds half of a UTF-16 surrogate pair, which is no character") from error

    name, value = str(entry.get("name", default_name)), entry[kind]
    if kind == "ids":
        if not isinstance(value, list) or any(type(id) is not int for id in value):
            raise ValueError("ids must be a list of integers")
        return Request(name, ids=value)
    if kind == "text":
        return Request(name, text=_text(entry, "text"))
    if kind == "prompt":
        roles = [("system", "system")] * ("system" in entry) + [("user", "prompt")]
        return Request(name, [{"role": role, "content": _text(entry, key)} for role, key in roles])
    if not value or not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise ValueError("messages must be a list of objects, each with a role and its content")
    return Request(
        name, [{**message, "role": _text(message, "role"), "content": _text(message, "content")} for message in value]
    )


def _text(entry: dict[str, Any], key: str) -> str:
    if not isinstance(text := entry.get(key), str):
        raise ValueError(f"{key} must be text")
    return text
