"""Engines that speculate, for every family, and ways to see and to steer what they do."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cache

import pytest

from strata.engine.sampling import Sampler
from strata.pack.synthetic.geometry import SIZES
from strata.pack.synthetic.writer import write_model
from tests import converted
from tests.models import CPU, CUDA, needs_gpu, open_engine, tiny_model

ONE_THREAD = replace(CPU, threads=1)
SYNTHETIC = replace(SIZES["small"], layers=4, ngram_rows=1000, experts=16, vocabulary=1024)
WITH_HEADS = ("qwen35moe", "qwen4exp", "synthetic")

# A GPU's machine need not have llama.cpp's converter, which makes the others.
EVERY_MODEL = [
    *(pytest.param(name, ONE_THREAD, id=name) for name in ("granitemoe", "qwen3moe", *WITH_HEADS)),
    *(pytest.param(name, CUDA, id=f"{name}-cuda", marks=needs_gpu) for name in ("granitemoe", "synthetic")),
]


def files_of(name, tmp_path_factory):
    """The model's path, and speculation.path."""
    return _files(name, tmp_path_factory.getbasetemp())


@cache
def _files(name, folder):
    if name == "granitemoe":
        return tiny_model(folder / f"{name}.gguf"), None
    if name == "synthetic":
        write_model(path := folder / f"{name}.gguf", SYNTHETIC, "IQ2_XS")
        return path, None
    if name == "qwen3moe":
        return converted.tiny(name).path, None
    oracle = converted.tiny_head(name, "block" if name == "qwen35moe" else "sidecar")
    return oracle.model, oracle.path and str(oracle.path)


def speculating(path, policy, settings=ONE_THREAD, end_ids=()):
    return open_engine(path, settings, "30%", "60%", speculation=policy, end_ids=end_ids)


# An MTP head multiplies each stream as a row, so on a GPU even a short chunk's cells may round as a prompt's do.
DRAFT_ROUNDING = {"reference": 0, "cpu": 0, "cuda": 1e-2}


@dataclass(frozen=True)
class Witness(Sampler):
    """Notes a digest of the logits behind each pick. A token alone would hide most damage to the state."""

    seen: list = field(default_factory=list)

    def pick(self, logits, seed, position):
        self.seen.append((position, hashlib.sha256(logits.tobytes()).hexdigest()[:12]))
        return super().pick(logits, seed, position)


def answer(engine, prompt, count, temperature=0.0, **options):
    """The tokens, and what they were picked from."""
    witness = Witness(temperature)
    return list(engine.generate(prompt, count, witness, 7, **options)), witness.seen
