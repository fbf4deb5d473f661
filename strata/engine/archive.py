"""Keeps conversations on disk, so that they outlive the process. docs/maintainers/formats.md describes the files.

A file is named after the engine and the tokens that made its state. So conversations share the files of a common start,
a turn writes only what is new, and whatever is found under a name is right for those tokens.
"""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.backends.limits import KV_SPAN
from strata.backends.ops import ARITHMETIC, Cells, Checkpoint, StatePool
from strata.backends.shapes import found_in
from strata.engine.archive_files import OVERHEAD, ArchiveFiles, Parts
from strata.engine.checkpoints import Checkpoints, Saved, thinned
from strata.engine.conversations import Conversation, LostError
from strata.errors import StrataError
from strata.pack.tensor import Tensor
from strata.planner.budgets import PARKED_CHECKPOINTS, checkpoints_kept
from strata.planner.config import MAX_CONTEXT
from strata.planner.plan import ModelFacts, Plan

_log = logging.getLogger(__name__)
FORMAT = 1  # It rises with any change to the files, or to the layout of a span or a checkpoint.
_MOST_ENTRIES = 256  # Every request is compared with each.
_MOST_ENTRY_BYTES = 8 * MAX_CONTEXT
_ON_FILE: Checkpoint = None  # It stands for a checkpoint that has not been read.


@dataclass(eq=False, kw_only=True)
class Entry(Conversation):
    """It lists a conversation's files, any of which may be gone."""

    name: str
    span_names: list[str]
    state_names: dict[int, str]

    @property
    def names(self) -> list[str]:
        """Returns its files in the order of their positions, so that what is left of a first part can be used."""
        placed = [*((index * KV_SPAN, name) for index, name in enumerate(self.span_names)), *self.state_names.items()]
        return [self.name, *(name for _, name in sorted(placed))]


@dataclass(eq=False, kw_only=True)
class Recalled(Conversation):
    """It is an entry as the source of a prompt. What is not among its `spans` is read when it is asked for."""

    entry: Entry
    read: Callable[[str], Parts] = field(repr=False)

    def span(self, index: int) -> Cells:
        return self.spans[index] if index < len(self.spans) else self.read(self.entry.span_names[index])[0]

    def read_checkpoint(self, position: int) -> Checkpoints:
        name = self.entry.state_names.get(position)
        return {position: Saved(self.read(name), self.entry.checkpoints[position].at_break)} if name else {}


def identity_of(plan: Plan, facts: ModelFacts) -> object:
    """Returns what state depends on, beside the tokens. A fingerprint covers few weights, so files' times count too."""
    paths = {tensor.path for tensor in (*facts.pack.tensors.values(), *found_in(facts.head, Tensor))}
    files = sorted((found.st_size, found.st_mtime_ns) for found in map(Path.stat, paths))
    return FORMAT, ARITHMETIC, facts.pack.fingerprint, files, plan.device, plan.kv.dtype, plan.skip_rank


class Archive:
    def __init__(self, files: ArchiveFiles, identity: object, states: StatePool, rewinds: bool) -> None:
        self._files, self._states, self._rewinds = files, states, rewinds
        self._identity = hashlib.sha256(repr((identity, KV_SPAN, states.span_bytes, states.checkpoint_bytes)).encode())
        self._prefix, self._entries, self._failure = f"{self._identity.hexdigest()[:16]}-", dict[str, Entry](), ""

    def improve(self, prompt: NDArray[np.int32], source: Conversation, start: int) -> tuple[Recalled, int] | None:
        """Returns a conversation and the prompt's start in it, if that is later than its `start` in `source`."""
        present = self._look()
        starts = {entry: self._start_in(entry, prompt, present) for entry in self._entries.values()}
        if max(starts.values(), default=0) <= start:
            return None
        best, spans = max(starts, key=starts.__getitem__), source.spans[: max(start - 1, 0) // KV_SPAN]
        checkpoints = {at: saved for at, saved in source.checkpoints.items() if at <= start}
        return Recalled(best.tokens, spans, checkpoints, entry=best, read=self._read), starts[best]

    def save(self, live: Conversation, slot: int, is_current: bool) -> None:
        """Writes what is new of the slot's conversation. A failure costs no request its answer.

        The slot `is_current` if its recurrent state is that after the last token.
        """
        try:
            if len(live.tokens):
                with self._files.writing() as room:
                    self._save(live, slot, is_current and not self._rewinds, room)
            self._failure = ""
        except Exception as error:  # A lost device raises its own kind.
            if (failure := getattr(error, "strerror", None) or str(error).rstrip(".")) != self._failure:
                _log.warning(f"Cannot keep a conversation in {self._files.path}: {failure}.")
            self._failure = failure

    def _save(self, live: Conversation, slot: int, saves_end: bool, room: int) -> None:
        present, end = self._look(), len(live.tokens)
        shared = {entry: entry.shared_with(live.tokens) for entry in self._entries.values()}
        replaced = [entry for entry in shared if entry.is_continued_by(shared[entry])]
        inherited = {  # After a restart, these alone have the state at the system prompt's end.
            at: saved
            for entry in replaced
            for at, saved in entry.checkpoints.items()
            if at <= shared[entry] and entry.state_names[at] in present
        }
        most = checkpoints_kept(PARKED_CHECKPOINTS, self._states.checkpoint_bytes)
        checkpoints = thinned(dict(sorted((inherited | live.checkpoints).items())), most - saves_end, live.anchors)
        if saves_end:
            checkpoints.setdefault(end, Saved(_ON_FILE, at_break=False))
        if not (ends := [*range(KV_SPAN, end, KV_SPAN), end] if self._rewinds else list(checkpoints)):
            return
        if not (length := max((each for each in ends if self._size(each, checkpoints) <= room), default=0)):
            self._files.trim(room)
            raise StrataError("conversations.size, or the disk, has no room for even a part of it")
        marks = {at: saved.at_break for at, saved in checkpoints.items() if at <= length}
        self._add(entry := self._entry(live.tokens[:length], live.settled, marks), replaced, room)

        present = self._files.names()
        for index, name in enumerate(entry.span_names):
            if name not in present:
                self._files.write(name, [self._states.read_span(slot, index, length)])
        for at, name in entry.state_names.items():
            if name not in present and saves_end and at == end:
                self._files.write(name, self._states.checkpoint(slot))
            elif name not in present and checkpoints[at].state is not _ON_FILE:
                self._files.write(name, checkpoints[at].state)
        self._files.touch(entry.names)

    def _add(self, entry: Entry, replaced: list[Entry], room: int) -> None:
        """Makes room for its files, and writes its list. That comes first, so a kill loses only the newest part."""
        others = self._entries.keys() - {each.name for each in replaced}
        if len(others) >= _MOST_ENTRIES:
            surplus = self._files.oldest_first(others)[: 1 - _MOST_ENTRIES]
            replaced = replaced + [self._entries[name] for name in surplus]
        in_use = {name for each in (entry, *self._entries.values()) if each not in replaced for name in each.names}
        self._files.remove({name for each in replaced for name in each.names[1:]} - in_use)
        self._files.trim(room - self._size(len(entry.tokens), entry.checkpoints), kept=set(entry.names))
        self._files.write(entry.name, _parts_of(entry))
        self._files.remove({each.name for each in replaced} - in_use)
        self._entries[entry.name] = entry

    def _look(self) -> set[str]:
        """Returns the folder's files, and learns what other processes have done to the entries."""
        present = self._files.names()
        names = sorted(name for name in present if name.startswith(self._prefix) and name.endswith(".tokens"))
        found = (self._entries.get(name) or self._read_entry(name) for name in names)
        self._entries = {entry.name: entry for entry in found if entry}
        return present

    def _start_in(self, entry: Entry, prompt: NDArray[np.int32], present: set[str]) -> int:
        spans = next((index for index, name in enumerate(entry.span_names) if name not in present), None)
        shared = min(entry.shared_with(prompt), len(prompt) if spans is None else spans * KV_SPAN)
        if self._rewinds:
            return shared
        return max((at for at, name in entry.state_names.items() if at <= shared and name in present), default=0)

    def _size(self, length: int, checkpoints: Checkpoints) -> int:
        """Returns no fewer than the bytes of the conversation's files, if it is cut at that length."""
        spans, states = -(-length // KV_SPAN), sum(at <= length for at in checkpoints)
        cells = spans * self._states.span_bytes + states * self._states.checkpoint_bytes
        return cells + 4 * length + (spans + states + 1) * OVERHEAD

    def _read(self, name: str) -> Parts:
        if not (parts := self._files.read(name, max(self._states.span_bytes, self._states.checkpoint_bytes))):
            raise LostError
        return parts

    def _read_entry(self, name: str) -> Entry | None:
        if not (parts := self._files.read(name, _MOST_ENTRY_BYTES)):
            return None
        tokens, [settled], positions, at_break = (part.view("<i4") for part in parts)
        return self._entry(tokens, int(settled), dict(zip(positions.tolist(), map(bool, at_break), strict=True)))

    def _entry(self, tokens: NDArray[np.int32], settled: int, marks: dict[int, bool]) -> Entry:
        """`marks` has each checkpoint's position, and whether that is a break."""
        entry = Entry(tokens, settled=settled, name="", span_names=[], state_names={})
        entry.checkpoints = {at: Saved(_ON_FILE, at_break) for at, at_break in marks.items()}
        entry.name = self._name(self._identity, "tokens", *_parts_of(entry))
        entry.state_names = {at: self._name(self._identity, "state", tokens[:at]) for at in marks}
        before = self._identity.copy()
        for start in range(0, len(tokens), KV_SPAN):
            deciding = tokens[start : start + KV_SPAN + 1]  # An MTP head's cell depends on the next token too.
            entry.span_names.append(self._name(before, "cells", np.array([start], "<i4"), deciding))
            before.update(tokens[start : start + KV_SPAN].data)
        return entry

    def _name(self, before: "hashlib._Hash", kind: str, *parts: NDArray[Any]) -> str:
        digest = before.copy()
        for part in parts:
            digest.update(part.data)
            digest.update(len(part).to_bytes(8, "little"))
        return f"{self._prefix}{digest.hexdigest()[:48]}.{kind}"


def _parts_of(entry: Entry) -> list[NDArray[np.int32]]:
    at_break = [saved.at_break for saved in entry.checkpoints.values()]
    return [np.asarray(part, "<i4") for part in (entry.tokens, [entry.settled], list(entry.checkpoints), at_break)]
