"""What `conversations.dir` keeps and finds, on a stand-in whose state shows every mistake."""

import errno
import multiprocessing
import os
import random
import shutil
import signal
import stat
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st

from strata.backends.limits import KV_SPAN
from strata.engine import archive, archive_files
from strata.engine.archive import Archive
from strata.engine.archive_files import ArchiveFiles
from strata.engine.prompt_cache import PromptCache
from strata.errors import StrataError
from strata.planner.plan import Plan
from tests.engine.test_conversations import END, SYSTEM, Tape
from tests.models import random_ids

KIB = 1024
TALK = SYSTEM + random_ids(300, END, 1)
either_kind = pytest.mark.parametrize("rewinds", [True, False], ids=["cells", "recurrent"])


class Process(Tape):
    """It is a newly started engine. Its spans and checkpoints are bytes, and large beside a file's header."""

    span_bytes = checkpoint_bytes = 256 * KIB

    def __init__(self, folder, rewinds=True, limit=1 << 30, identity="model", ram=0):
        super().__init__(ram, rewinds)
        kept = Archive(ArchiveFiles(folder, limit), identity, self, rewinds)
        self.cache = PromptCache(Plan(prompt_cache=True, parked_bytes=ram), self, self.pool, rewinds, {END}, kept)
        self.budget = np.inf

    def checkpoint(self, slot):
        tokens = np.int32(self.state).view(np.uint8)
        return [tokens, np.zeros(self.checkpoint_bytes - tokens.size, np.uint8)]

    def restore(self, slot, state):
        self.state = state[0].view(np.int32).tolist()

    def read_span(self, slot, index, end):
        cells = [-1 if token is None else token for token in super().read_span(slot, index, end).values()]
        return np.resize(np.int32(cells), self.span_bytes // 4).view(np.uint8)

    def write_span(self, slot, index, end, cells):
        super().write_span(slot, index, end, dict(enumerate(cells.view(np.int32)[:KV_SPAN].tolist(), index * KV_SPAN)))


def files_in(folder, kind="*"):
    return sorted(folder.glob(f"parked/*-*.{kind}"))


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@either_kind
def test_a_conversation_and_its_system_prompt_outlive_restarts(tmp_path, rewinds):
    talk = list(TALK)
    for turn in range(6):
        assert Process(tmp_path, rewinds).read(talk, [1, 2]) == (turn and len(talk) - 200)
        talk += [1, 2, *random_ids(200, END, turn + 2)]
    assert len(files_in(tmp_path, "tokens")) == 1 and len(files_in(tmp_path, "state")) == (0 if rewinds else 4)
    assert len(files_in(tmp_path, "cells")) == -(-(len(talk) - 200) // KV_SPAN)
    assert Process(tmp_path, rewinds).read([*SYSTEM, END, END]) == len(SYSTEM)


def test_a_turn_writes_only_what_is_new_and_ram_is_asked_first(tmp_path):
    process = Process(tmp_path)
    process.read(TALK)
    process.copies = 0
    process.read([*TALK, 1, 2])
    assert process.copies == 1
    process.read([*SYSTEM, END, END])
    assert len(files_in(tmp_path, "cells")) == 4 + 1


def test_an_unkept_request_leaves_nothing(tmp_path):
    Process(tmp_path).read(TALK, keep_state=False)
    assert not files_in(tmp_path)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at % len(data)] ^= 1 << at % 8
    path.write_bytes(data)


DAMAGES = {
    "flipped": flip,
    "header": lambda path, at: flip(path, at % 32),
    "cut": lambda path, at: os.truncate(path, at % path.stat().st_size),
    "emptied": lambda path, _: path.write_bytes(b""),
    "zeroed": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "endless": lambda path, _: os.truncate(path, 1 << 28),
    "gone": lambda path, _: path.unlink(),
    "another": lambda path, _: shutil.copy(next(e for e in files_in(path.parents[1], "cells") if e != path), path),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(("kind", "rewinds"), [("tokens", True), ("cells", True), ("cells", False), ("state", False)])
def test_a_damaged_file_is_a_miss_and_is_written_again(tmp_path, kind, rewinds, damage):
    Process(tmp_path, rewinds).read(TALK)
    paths = files_in(tmp_path, kind)
    for path in paths if kind == "state" else paths[:1]:
        DAMAGES[damage](path, random.Random(kind + damage).getrandbits(30))
    assert Process(tmp_path, rewinds).read([*TALK, 1]) < len(TALK)
    assert Process(tmp_path, rewinds).read([*TALK, 1, 2]) == len(TALK) + 1


def test_a_file_that_can_be_neither_read_nor_removed_costs_only_its_tokens(tmp_path, caplog):
    Process(tmp_path).read(TALK)
    last = min(files_in(tmp_path, "cells"), key=lambda path: path.stat().st_mtime_ns)
    last.unlink()
    last.mkdir()
    assert Process(tmp_path).read(TALK) == 3 * KV_SPAN and "Cannot read" in caplog.text


def test_another_engines_files_are_a_miss_even_under_our_names(tmp_path):
    for name in ("ours", "theirs"):
        Process(tmp_path / name, identity=name).read(TALK)
    assert Process(tmp_path / "theirs", identity="third").read(TALK) == 0
    assert Process(tmp_path / "theirs", identity="theirs").read(TALK) == len(TALK) - 1
    for path in files_in(tmp_path / "ours", "cells"):
        shutil.copy(files_in(tmp_path / "theirs", "cells")[0], path)
    assert Process(tmp_path / "ours", identity="ours").read(TALK) == 0


def killed_while_writing(folder, rewinds, renames):
    replace, left = Path.replace, iter(range(renames, -1, -1))

    def dying(partial, target):
        if not next(left):
            os.truncate(partial, partial.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        return replace(partial, target)

    Path.replace = dying
    Process(folder, rewinds).read(TALK + random_ids(600, END, 2))


def in_children(*calls):
    children = [multiprocessing.get_context("fork").Process(target=call[0], args=call[1:]) for call in calls]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
    return [child.exitcode for child in children]


@either_kind
@pytest.mark.parametrize("renames", range(4))
def test_a_kill_in_the_middle_of_a_write_leaves_a_first_part_and_no_litter(tmp_path, rewinds, renames):
    Process(tmp_path, rewinds).read(TALK)
    assert in_children((killed_while_writing, tmp_path, rewinds, renames)) == [-signal.SIGKILL]
    assert (tmp_path / "parked/partial").exists()
    assert len(SYSTEM) <= Process(tmp_path, rewinds).read(TALK + random_ids(600, END, 2)) < len(TALK) + 599
    assert not (tmp_path / "parked/partial").exists()


def talking(folder, limit, seed):
    draws, talks, reused = random.Random(seed), [SYSTEM, SYSTEM, []], 0
    for _ in range(25):
        which = draws.randrange(3)
        talks[which] = talks[which] + random_ids(60, END, len(talks[which]) + which)  # Both say the same.
        reused += Process(folder, seed % 3 > 0, limit, identity=seed % 3 > 0).read(talks[which])
        with FileLock(folder / "parked/lock", mode=0o600):
            assert size_of(folder) <= limit
    assert reused


def test_processes_share_a_folder_and_its_limit(tmp_path):
    assert in_children(*((talking, tmp_path, 4096 * KIB, seed) for seed in range(3))) == [0, 0, 0]


def test_a_running_process_finds_what_another_has_kept(tmp_path):
    one, other = Process(tmp_path), Process(tmp_path)
    other.read([1, 2, 3])
    one.read(TALK)
    assert other.read([*TALK, 1]) == len(TALK)


def test_a_process_that_is_stopped_in_its_turn_holds_up_no_answer(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(archive_files, "_PATIENCE_S", 0.01)
    Process(tmp_path).read(TALK)
    with FileLock(tmp_path / "parked/lock"):
        assert Process(tmp_path).read([*TALK, 1]) == len(TALK) and "Cannot keep" in caplog.text


def test_the_longest_unused_goes_first_and_from_its_end(tmp_path):
    old, used, new = (random_ids(4 * KV_SPAN, END, seed) for seed in range(3))
    for talk in (used, old, used, new):
        Process(tmp_path, limit=3000 * KIB).read(talk)
    found = [Process(tmp_path).read([*talk, 1], keep_state=False) for talk in (old, used, new)]
    assert found == [2 * KV_SPAN, 4 * KV_SPAN, 4 * KV_SPAN] and size_of(tmp_path) <= 3000 * KIB


@pytest.mark.parametrize(("rewinds", "kib", "kept"), [(True, 800, 2 * KV_SPAN), (False, 1800, len(SYSTEM))])
def test_of_a_conversation_over_the_limit_the_start_is_kept(tmp_path, rewinds, kib, kept):
    Process(tmp_path, rewinds, kib * KIB).read(TALK)
    assert size_of(tmp_path) <= kib * KIB and Process(tmp_path, rewinds).read(TALK) == kept


def test_a_limit_that_holds_nothing_is_warned_about_once_and_kept(tmp_path, caplog):
    Process(tmp_path).read(TALK)
    process = Process(tmp_path, limit=KIB)
    process.read(TALK)
    process.read([*TALK, 1])
    assert size_of(tmp_path) <= KIB and ["conversations.size" in line for line in caplog.messages] == [True]


def test_the_entries_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_MOST_ENTRIES", 3)
    for token in range(5):
        Process(tmp_path).read([token] * 9)
    assert len(files_in(tmp_path)) == 6
    assert [Process(tmp_path).read([token] * 9, keep_state=False) for token in range(5)] == [0, 0, 8, 8, 8]


def test_a_nearly_full_disk_is_not_filled(tmp_path, monkeypatch):
    usage = namedtuple("usage", "total free")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(1 << 40, (1 << 30) + 800 * KIB - size_of(tmp_path)))
    Process(tmp_path).read(TALK)
    assert 0 < size_of(tmp_path) <= 800 * KIB


def test_a_failed_write_and_a_deleted_folder_cost_no_answer(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    process = Process(tmp_path / "kept")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", full)
        process.read(TALK)
    assert "No space left" in caplog.text and size_of(tmp_path) == 0
    shutil.rmtree(tmp_path / "kept")
    assert process.read([*TALK, 1]) == len(TALK) and Process(tmp_path / "kept").read(TALK) == len(TALK) - 1


def test_only_the_owner_can_read_it_and_the_users_own_files_stay(tmp_path):
    (tmp_path / "open/parked").mkdir(parents=True)
    mine = [tmp_path / "open/notes.txt", tmp_path / "open/parked/notes.txt"]
    for path in mine:
        path.write_bytes(bytes(2048 * KIB))
    usual, before = os.umask(0), (tmp_path / "open").stat().st_mode
    try:
        for name in ("open", "new"):
            Process(tmp_path / name, False, 1400 * KIB).read(TALK)
    finally:
        os.umask(usual)
    made = {*tmp_path.rglob("*")} - {tmp_path / "open", *mine}
    assert {stat.S_IMODE(path.stat().st_mode) for path in made} == {0o600, 0o700}
    assert all(path.exists() for path in mine) and (tmp_path / "open").stat().st_mode == before


def test_a_folder_that_cannot_be_used_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/parked").symlink_to(tmp_path)
    for name, cause in [("file", "File exists"), ("file/below", "Not a directory"), ("linked", "is a link")]:
        with pytest.raises(StrataError, match=rf"{cause}.*conversations\.dir"):
            Process(tmp_path / name)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(StrataError, match="another user"):
        Process(tmp_path / "theirs")


@settings(max_examples=25)
@given(
    st.integers(0, 24),
    st.booleans(),
    st.lists(
        st.tuples(st.integers(0, 3), st.just(0) | st.integers(0, 700), st.integers(1, 600), st.integers(0, 1 << 16)),
        min_size=4,
        max_size=10,
    ),
)
def test_any_history_of_restarts_and_damage_restores_the_right_state(tmp_path_factory, spans, rewinds, requests):
    folder, limit = tmp_path_factory.mktemp("kept"), spans * Process.span_bytes
    process, talks = None, [list(SYSTEM), list(SYSTEM), SYSTEM[:300], []]
    for seed, (which, dropped, added, luck) in enumerate(requests):
        if luck % 3 == 0 and len(paths := files_in(folder)) > 1:
            flip(paths[luck % len(paths)], luck)
        process = process if process and luck % 2 else Process(folder, rewinds, limit, ram=limit * (luck % 5 > 2))
        talk = talks[which][: max(len(talks[which]) - dropped, 0)] + random_ids(added, END, seed)
        process.read(talk, [1, 2], keep_state=luck % 7 > 0, anchors=[len(talk) // 2, len(talk) - 1] * (luck % 11 > 5))
        talks[which] = [*talk, 1, 2]
        assert size_of(folder) <= limit
    shutil.rmtree(folder)
