"""Makes a model's expert profile on first use, from built-in text that no workload uses."""

from pathlib import Path

import numpy as np

from strata.backends.native import supported_simd
from strata.engine.engine import Engine
from strata.engine.settings import Settings
from strata.models.model import Model
from strata.pack.pack import Pack
from strata.pack.profile import Profile
from strata.pack.progress import with_progress
from strata.paths import cached
from strata.policies.placement import Static
from strata.tiers.residency import Tier

_PASSAGE_TOKENS = 512


def profile_path(pack: Pack, model: Model, threads: int) -> Path:
    return cached(f"packs/{pack.fingerprint}/profile.json", lambda to: calibrate(pack, model, threads).save(to))


def calibrate(pack: Pack, model: Model, threads: int) -> Profile:
    """Every expert stays on file, so this fits any machine; each passage reads the model once."""
    layout = model.experts
    passages = Path(__file__).with_name("calibration.txt").read_text(encoding="utf-8").split("\n---\n")
    settings = Settings("cpu", threads, supported_simd()[0], max_context=_PASSAGE_TOKENS, chunk=_PASSAGE_TOKENS)
    counts = np.zeros(layout.shape, np.int64)
    with Engine(model, settings, np.full(layout.shape, Tier.FILE, np.uint8), Static()) as engine:
        for passage in with_progress(passages, "Calibrating the expert profile"):
            engine.position = 0
            # A vocabulary that cannot spell the passage still gets a profile, of one token.
            for _, routed in engine.prefill_chunks(pack.tokenizer.encode(passage)[:_PASSAGE_TOKENS] or [0]):
                np.add.at(counts, (np.arange(layout.layers)[:, None, None], routed), 1)
    return Profile(counts)
