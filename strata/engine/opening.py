"""Turns a config into a running engine. Every front end comes this way."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from strata.engine.calibration import profile_path
from strata.engine.engine import Engine
from strata.errors import StrataError
from strata.models import model_of
from strata.models.model import Model
from strata.models.mtp import MtpHead, read_head
from strata.pack.pack import Pack
from strata.pack.profile import Profile, stored_copy
from strata.pack.synthetic.script import is_synthetic
from strata.planner.config import EngineConfig
from strata.planner.machine import Machine
from strata.planner.plan import ModelFacts, Plan
from strata.planner.planner import check_machine, propose
from strata.platform.paths import user_path
from strata.platform.progress import in_progress
from strata.policies.optimal import Optimal
from strata.policies.placement import Static
from strata.policies.specs import Spec, make_policy, spec_of
from strata.policies.speculation import Mtp

_log = logging.getLogger(__name__)


def open_engine(config: EngineConfig | Plan, pack: Pack | None = None, chats: bool = False) -> Engine:
    """Plans for this machine and logs the plan, unless it is given one that was made before, and perhaps its pack.

    For a caller that `chats`, the tokenizer and the template are made ready while the weights load.
    """
    if isinstance(config, Plan):
        model = model_of(pack := pack or Pack(Path(config.model_path)))
        return Engine(config, _facts(pack, model, Path(config.profile_path), head_for(config.speculation, pack, model)))
    facts = read_model(config, machine := Machine())
    proposal = propose(config, facts, machine)
    _log.info(proposal.explanation)
    if is_synthetic(facts.pack):
        _log.warning("The model is synthetic, so its text means nothing.")
    for warning in proposal.warnings:
        _log.warning(warning)
    with in_progress("Loading the model"), ThreadPoolExecutor(1) as beside:
        if chats:  # If this fails, so does the first request, which then says why.
            beside.submit(facts.pack.tokenizer.encode_chat, [{"role": "user", "content": "Hello"}])
        return Engine(proposal.plan, facts, proposal.explanation)


def read_model(config: EngineConfig, machine: Machine) -> ModelFacts:
    """Fetches or converts the model and calibrates its profile, if need be. It reads no other weights."""
    if isinstance(make_policy("tier", config.tier or spec_of(Static)), Optimal):
        raise StrataError("tier=optimal needs to know the future, so it runs only with engine=replay.")
    check_machine(config, machine)  # This comes before any download.
    if not config.source:
        raise StrataError(
            "This pack needs pack.path: a GGUF file (any part of a split one), its folder, or "
            "hf://owner/repo/file.gguf. With no model at hand, pack=synthetic writes a stand-in."
        )
    model, head = model_of(pack := Pack(config.source.file())), None
    pack.tokenizer  # noqa: B018 (It refuses a vocabulary that strata cannot use.)
    if config.speculation:
        head = head_for(config.speculation, pack, model)
    elif not config.tier:
        head = _automatic_head(spec_of(Mtp, **config.drafting | {"optional": True}), pack, model)
    if config.profile:
        return _facts(pack, model, stored_copy(config.profile, model.experts.shape), head)
    return _facts(pack, model, profile_path(pack, model, config.threads or machine.cores), head)


def head_for(speculation: Spec, pack: Pack, model: Model) -> MtpHead | None:
    """Returns the head that the policy drafts with, if any."""
    if not (policy := make_policy("speculation", speculation)).uses_head:
        return None
    head = read_head(pack, model, user_path(policy.path) if policy.path else None)
    if head is None and not policy.optional:
        raise StrataError(
            "speculation=mtp cannot run: this model has no MTP head. Use speculation=lookup, or set speculation.path "
            "if its head is published apart."
        )
    return head


def _automatic_head(speculation: Spec, pack: Pack, model: Model) -> MtpHead | None:
    """A head that nobody asked for must not stop a model from running."""
    try:
        return head_for(speculation, pack, model)
    except StrataError as error:
        if speculation.get("path"):
            raise
        _log.warning(f"The model's MTP head is not used. {error}")
        return None


def _facts(pack: Pack, model: Model, profile: Path, head: MtpHead | None) -> ModelFacts:
    return ModelFacts(pack, model, Profile.load(profile, model.experts.shape).ranking(), str(profile), head)
