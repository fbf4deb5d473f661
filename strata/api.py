"""The Python interface: load a model, and stream its answers. It is public, and docs/python.md describes it."""

import logging
import os
import threading
import weakref
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Self

from strata.engine.calibration import profile_path
from strata.engine.engine import Engine
from strata.engine.loading import Policies
from strata.engine.machine import Machine
from strata.engine.plan import refuse_impossible, resolve
from strata.engine.sampling import Sampler
from strata.engine.settings import DEVICES, Wishes
from strata.errors import StrataError
from strata.models import model_of
from strata.pack.pack import Pack
from strata.pack.profile import Profile
from strata.pack.sources import locate
from strata.pack.synthetic.script import is_synthetic
from strata.pack.tokenizer import TextStream, Tokenizer
from strata.policies.lookahead import Auto
from strata.policies.placement import Adaptive
from strata.tiers.budget import Budget

_log = logging.getLogger(__name__)


def load(
    path: str | os.PathLike[str],
    *,
    device: str = "auto",
    threads: int | str = "auto",
    vram: str = "auto",
    ram: str = "auto",
    max_context: int = Wishes.max_context,
) -> "LoadedModel":
    """The arguments are `strata-run`'s pack.path, device, threads, memory.vram, memory.ram and kv.max_context."""
    if not isinstance(path, str | os.PathLike):
        raise StrataError(f"path is {path!r}; it must name a model's file, its folder or its Hub id.")
    if device not in ("auto", *DEVICES):
        raise StrataError(f"device={device!r} is unknown. Choose from: auto, {', '.join(DEVICES)}.")
    wishes = Wishes(
        device=None if device == "auto" else device,
        threads=None if threads == "auto" else _count("threads", threads, 1, 1024),
        vram=None if vram == "auto" else Budget.parse(str(vram), "vram"),
        ram=None if ram == "auto" else Budget.parse(str(ram), "ram"),
        max_context=_count("max_context", max_context, 1, 1 << 24),
    )
    machine = Machine()
    refuse_impossible(wishes, machine)  # before any download
    pack = Pack(locate(os.fspath(path)))
    model, tokenizer = model_of(pack), pack.tokenizer
    if is_synthetic(pack):
        _log.warning("The model is synthetic, so its text means nothing.")
    ranking = Profile.load(profile_path(pack, model, wishes.threads or machine.cores), model.experts.shape).ranking()
    plan = resolve(wishes, model, ranking, machine)
    _log.info(str(plan))
    return LoadedModel(Engine(model, plan.settings, ranking, Policies(Adaptive(), Auto())), tokenizer, max_context)


class LoadedModel:
    """What `load` returns. It answers one prompt at a time."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, max_context: int) -> None:
        self._engine, self._tokenizer, self._max_context = engine, tokenizer, max_context
        self._current: Iterator[int] | None = None
        self._lock = threading.Lock()  # a pass releases the GIL, and must not lose its memory meanwhile
        self._release = weakref.finalize(self, _close, engine, self._lock)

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
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not (messages and isinstance(messages, list) and all(map(_is_message, messages))):
            raise StrataError("A prompt is a string, or a list of dicts that each have a `role` and a `content`.")
        ids, sampler = self._tokenizer.encode_chat(messages), _sampler(temperature, top_p, top_k)
        if len(ids) + _count("max_tokens", max_tokens, 1, 1 << 24) > self._max_context:
            raise StrataError(
                f"The prompt has {len(ids):,} tokens and up to {max_tokens:,} new ones, which exceeds "
                f"max_context={self._max_context}. Raise that, or lower max_tokens."
            )
        seed = _count("seed", seed, 0, 2**64 - 1)
        self._current = tokens = self._engine.generate(ids, max_tokens, sampler, seed, self._tokenizer.end_ids)
        return self._text_of(tokens)

    def close(self) -> None:
        """Frees the model's memory."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _text_of(self, tokens: Iterator[int]) -> Iterator[str]:
        text = TextStream(self._tokenizer)
        while (token := self._next(tokens)) is not None:
            yield text.push(token)
        if tail := text.finish():
            yield tail

    def _next(self, tokens: Iterator[int]) -> int | None:
        with self._lock:
            if not self._release.alive:
                raise StrataError("The model is closed. Read the stream inside the `with` block.")
            if tokens is not self._current:
                raise StrataError("A newer stream has replaced this one. A model answers one prompt at a time.")
            return next(tokens, None)


def _close(engine: Engine, lock: threading.Lock) -> None:
    with lock:
        engine.close()


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _sampler(temperature: float, top_p: float, top_k: int) -> Sampler:
    for name, value, kind in [("temperature", temperature, Real), ("top_p", top_p, Real), ("top_k", top_k, Integral)]:
        if not isinstance(value, kind):
            raise StrataError(f"{name} is {value!r}; give a {'whole ' * (kind is Integral)}number, or leave it out.")
    return Sampler(temperature, top_p, top_k)


def _count(name: str, value: object, least: int, most: int) -> int:
    if not isinstance(value, int) or not least <= value <= most:
        raise StrataError(f"{name} is {value!r}; it must be a whole number from {least} to {most:,}.")
    return value
