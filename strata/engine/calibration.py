"""Makes a model's expert profile on first use, from built-in text that no workload uses."""

import logging
from pathlib import Path

import numpy as np

from strata.backends.native import supported_simd
from strata.engine.engine import Engine
from strata.models.model import Model
from strata.pack.pack import Pack
from strata.pack.profile import Profile
from strata.pack.synthetic.script import is_synthetic, stored_profile
from strata.planner.plan import ModelFacts, Plan
from strata.platform.paths import cached
from strata.platform.progress import in_progress
from strata.tiers.budget import Budget

_log = logging.getLogger(__name__)
_PASSAGE_TOKENS = 256


def profile_path(pack: Pack, model: Model, threads: int) -> Path:
    def build(path: Path) -> None:
        profile = stored_profile(pack, model.experts.shape) if is_synthetic(pack) else calibrate(pack, model, threads)
        profile.save(path)

    return cached(f"packs/{pack.fingerprint}/profile.json", build)


def calibrate(pack: Pack, model: Model, threads: int) -> Profile:
    """Every expert stays on file, so this fits any machine. All passages are one chunk, which reads the model once."""
    if not (layout := model.experts).layers:
        return Profile(np.zeros(layout.shape, np.int64))
    passages = Path(__file__).with_name("calibration.txt").read_text(encoding="utf-8").split("\n---\n")
    # A vocabulary that cannot spell the passages still gets a profile, of one token.
    ids = [id for passage in passages for id in pack.tokenizer.encode_prompt(passage + "\n\n")[:_PASSAGE_TOKENS]] or [0]
    _log.info(f"Calibrating the expert profile: one pass of {len(ids)} tokens over the model's file.")
    plan = Plan("cpu", threads, supported_simd()[0], ram=Budget(0, "slots"), max_context=len(ids), chunk=len(ids))
    facts = ModelFacts(pack, model, np.arange(layout.layers * layout.experts))
    with in_progress("Calibrating"), Engine(plan, facts) as engine:
        routed = engine.call(lambda scheduler: scheduler.executor.prefill(scheduler.sequence, ids).routed)
    return Profile(np.array([np.bincount(layer.ravel(), minlength=layout.experts) for layer in routed]))
