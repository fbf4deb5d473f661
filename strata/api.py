"""Loads a model in Python, and chats with it. This is public, and docs/python.md describes it."""

import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from numbers import Integral, Real
from typing import Any, Self

import pydantic_core

from strata.chat.conversation import encode_conversation
from strata.chat.events import Answer, gather
from strata.chat.openai_shapes import ChatBody, message_json
from strata.chat.responder import Responder
from strata.engine.engine import Engine
from strata.engine.opening import open_engine
from strata.engine.request import Done, Request, Stream, Tokens
from strata.engine.sampling import Sampler
from strata.errors import StrataError, first_line, whole_number
from strata.pack.tokenizer import TextStream
from strata.planner.config import read_config
from strata.planner.key_files import apply_file, group_file
from strata.planner.keys import AUTO, EngineKeys
from strata.platform.paths import user_path
from strata.policies.specs import POLICY_GROUPS

_log = logging.getLogger(__name__)
_SHORT_NAMES = {"vram": "memory.vram", "ram": "memory.ram", "max_context": "kv.max_context"}
_CHAT_OPTIONS = (
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "stop", "max_tokens", "max_completion_tokens"),
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repeat_penalty", "seed"),
    *("logit_bias", "logprobs", "top_logprobs", "reasoning_effort", "reasoning_budget_tokens", "chat_template_kwargs"),
    "continue_final_message",
)


def load(
    path: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    prompt_cache: bool = True,
    **settings: Any,
) -> "LoadedModel":
    """The settings are the engine's config keys, and beat those of the file `config`. A dot is two underscores."""
    if not isinstance(config, str | os.PathLike | None):
        raise StrataError(f"config is {config!r}; it must name a YAML file, such as the tuned.yaml of tune.")
    if not (isinstance(path, str | os.PathLike) or (path is None and config)):
        raise StrataError(f"path is {path!r}; it must name a model's file, its folder or its Hub id.")
    keys = asdict(EngineKeys()) | {group: _policy(group, AUTO) for group in POLICY_GROUPS}
    if config is not None:
        apply_file(keys, user_path(os.fspath(config)))
    keys |= {group: _policy(group, settings.pop(group)) for group in POLICY_GROUPS if group in settings}
    if nameless := [group for group in POLICY_GROUPS if "_target_" not in keys[group]]:
        raise StrataError(f"The config of {nameless[0]} names no class. It needs a line `_target_: module.Class`.")
    for name, value in (settings | ({} if path is None else {"pack.path": os.fspath(path)})).items():
        group, _, key = _SHORT_NAMES.get(name, name).replace("__", ".").rpartition(".")
        if not isinstance(within := keys.get(group) if group else keys, dict) or isinstance(within.get(key, {}), dict):
            raise StrataError(f"There is no setting {name} here. docs/reference.md lists the keys.")
        within[key] = value
    if keys["memory"]["cap"] or keys["pack"]["save_profile"]:
        raise StrataError("memory.cap and pack.save_profile need strata-run. memory.ram_total limits this process.")
    return LoadedModel(open_engine(read_config(keys, prompt_cache)))


class ChatMessage(dict[str, Any]):
    """As a dict it is the assistant's message in OpenAI's shape, so it can join the next turn's messages."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(message_json(answer.message))
        self.content, self.reasoning = answer.message.content, answer.message.reasoning
        self.tool_calls: list[dict[str, Any]] = self.get("tool_calls", [])
        self.finish_reason, self.usage, self.logprobs = answer.finish.reason, answer.finish.usage, answer.logprobs


class LoadedModel:
    """`load` returns this. Threads may share it, and their requests run together."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._tokenizer = engine, engine.facts.pack.tokenizer
        self._responder, self._thread = Responder(engine), threading.local()

    def chat(self, messages: str | Sequence[Mapping[str, Any]], **options: Any) -> ChatMessage:
        """Answers a user's message, or a list of messages. They and the options are those of OpenAI's chat API."""
        self._engine.require_open()
        if unknown := options.keys() - _CHAT_OPTIONS:
            raise StrataError(f"chat has no option {min(unknown)}. It takes: {', '.join(_CHAT_OPTIONS)}.")
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        fields = {name: _plain(name, value) for name, value in (options | {"messages": turns}).items()}
        reply = self._responder.start(ChatBody.read(pydantic_core.to_json(fields)).request())
        try:
            self._replace_stream(None)
            return ChatMessage(gather(reply))
        finally:
            reply.cancel()  # Ctrl-C must not leave it running.

    def stream(
        self,
        prompt: str | list[dict[str, str]],
        *,
        max_tokens: int = 128,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int = 101,
    ) -> Iterator[str]:
        """Yields the text of each token of the answer to a user's message, or to a list of `role` and `content`."""
        self._engine.require_open()
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not (messages and isinstance(messages, list) and all(map(_is_message, messages))):
            raise StrataError("A prompt is a string, or a list of dicts that each have a `role` and a `content`.")
        request = Request(
            encode_conversation(messages, self._tokenizer, self._engine.plan.max_context),
            whole_number("max_tokens", max_tokens),
            _sampler(temperature, top_p, top_k),
            whole_number("seed", seed, 0, 2**64 - 1),
            self._tokenizer.end_ids,
        )
        self._replace_stream(stream := self._engine.submit(request))
        next(text := self._text_of(stream))  # From here on, dropping it cancels the request.
        return text

    def close(self) -> None:
        """Frees the model's memory."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _replace_stream(self, stream: Stream | None) -> None:
        """A thread must not wait for a stream that it has abandoned. Those of other threads go on."""
        older, self._thread.stream = getattr(self._thread, "stream", None), stream
        if older:
            older.cancel()

    def _text_of(self, stream: Stream) -> Iterator[str]:
        text = TextStream(self._tokenizer)
        try:
            yield ""
            for event in stream:
                self._require_current(stream)
                for token in event.ids if isinstance(event, Tokens) else ():
                    yield text.push(token)
                    self._require_current(stream)
                if isinstance(event, Done) and event.reason == "length":
                    _log.info(f"An answer was cut at max_tokens={stream.request.max_tokens}.")
            if tail := text.finish():
                yield tail
        finally:
            stream.cancel()

    def _require_current(self, stream: Stream) -> None:
        self._engine.require_open()
        if stream.is_cancelled:
            raise StrataError("A newer stream or chat has replaced this one. A thread gets one answer at a time.")


def _policy(group: str, choice: object) -> Any:
    """A name stands for that file of the group. Anything else is the policy itself, or its class."""
    if not isinstance(choice, str):
        return {"_target_": choice} | ({"adapt_async": AUTO} if group == "tier" else {})
    return group_file(group, choice)[group]


def _plain(name: str, value: object) -> Any:
    """Takes tuples, NumPy's numbers and the objects of OpenAI's library for the JSON that they stand for."""

    def fallback(each: Any) -> Any:
        if isinstance(each, Mapping):
            return dict(each)
        if isinstance(each, Real):
            return int(each) if isinstance(each, Integral) else float(each)
        raise ValueError(f"a {type(each).__name__} has no form in JSON")

    try:
        return pydantic_core.from_json(pydantic_core.to_json(value, fallback=fallback), allow_inf_nan=False)
    except ValueError as error:
        raise StrataError(
            f"{name} must be made of dicts, lists, text and finite numbers: {first_line(error)}"
        ) from None


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _sampler(temperature: float, top_p: float, top_k: int) -> Sampler:
    for name, value, kind in [("temperature", temperature, Real), ("top_p", top_p, Real), ("top_k", top_k, Integral)]:
        if not isinstance(value, kind):
            raise StrataError(f"{name} is {value!r}; give a {'whole ' * (kind is Integral)}number, or leave it out.")
    if temperature == 0 and (top_k or top_p < 1):
        _log.warning("top_k and top_p have no effect while temperature is 0.")
    return Sampler(temperature, top_p, top_k)
