"""Tiny random models of every family, as llama.cpp converts them, with the logits that transformers gives."""

import hashlib
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from strata.paths import cached
from tests import llamacpp

FAMILIES = ("granitemoe", "qwen3moe", "qwen35moe", "qwen4exp")
GENERATOR = Path(__file__).with_name("make_converted.py")


@dataclass(frozen=True)
class Oracle:
    path: Path  # an F32 GGUF
    ids: list[int]
    logits: np.ndarray  # [len(ids), vocabulary] float32


def tiny(family: str, other_spelling: bool = False) -> Oracle:
    """The other spelling has merged the tensors that the converter leaves apart by default, and the reverse.

    That of qwen35moe also has an MTP block. The logits are the same.
    """
    key = hashlib.sha256(GENERATOR.read_bytes()).hexdigest()[:16]
    folder = cached(f"oracles/{key}/complete", _generate).parent
    with np.load(folder / f"{family}.npz") as saved:
        path = folder / f"{family}{'-other' if other_spelling else ''}.gguf"
        return Oracle(path, saved["ids"].tolist(), saved["logits"])


def _generate(marker: Path) -> None:
    # In a process of its own, because the converter brings its own version of the gguf package.
    subprocess.run([sys.executable, GENERATOR, llamacpp.source(), marker.parent], check=True)
    marker.touch()
