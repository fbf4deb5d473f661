"""Writes an arm's engine settings as a file that needs no other of the user's, and works from any folder."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from strata.config.compose import Arm, compose_request
from strata.config.overrides import escaped
from strata.config.schema import default_keys
from strata.pack.source import found_from
from strata.planner.keys import EngineKeys
from strata.platform.paths import replacing, shipped, user_path
from strata.policies.specs import POLICY_GROUPS

_OF_A_RUN = {"pack": "save_profile", "memory": "cap"}  # Only strata-run can use these keys of the engine.
_PATHS = ("path", "profile")  # These keys hold a path in any group.


def write_experiment(path: Path, arm: Arm, overrides: list[str], note: str) -> None:
    """Names the shipped groups that the arm's `overrides` choose, and then each value that differs from theirs."""
    chosen = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
    groups: dict[str, str | None] = {
        group: name for group, name in chosen.items() if group in ("pack", *POLICY_GROUPS) and _is_shipped(group, name)
    }
    switches = {key: value for key, value in default_keys().items() if key.startswith("STRATA_")}
    base = compose_request([f"{key}={name}" for key, name in groups.items()], False).arms[0].config | switches
    for key in switches.keys() & chosen.keys():  # Even at its default, it has to beat the environment's value.
        del base[key]
    wanted = _for_use(arm.config)
    if wanted["pack"]["path"]:  # Python has no default model.
        del base["pack"]["path"]
    for group in POLICY_GROUPS:
        if wanted[group]["_target_"] != base[group]["_target_"] or not base[group].keys() <= wanted[group].keys():
            groups[group], base[group] = None, {}  # A file of the user's chose it, so it is written out whole.

    document = escaped({key: value for key, value in _changes(wanted, base).items() if value != {}})
    if groups:
        document = {"defaults": [{f"override /{group}": name} for group, name in groups.items()]} | document
    if arm.environment:  # It also says where the user's own classes are.
        document["hydra"] = {"job": {"env_set": escaped(arm.environment)}}
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        comments = "".join(f"# {line}\n" for line in ["@package _global_", *note.splitlines()])
        partial.write_text(comments + OmegaConf.to_yaml(document), encoding="utf-8")


def _is_shipped(group: str, name: str) -> bool:
    return any(file.stem == name for file in (shipped("conf") / group).glob("*.yaml"))


def _for_use(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the engine's keys, with absolute paths."""
    config = {key.name: config[key.name] for key in fields(EngineKeys)}
    for name, group in config.items():
        if isinstance(group, dict):
            paths = {key: found_from(None, text) for key in _PATHS if isinstance(text := group.get(key), str) and text}
            paths |= {"dir": str(user_path(group["dir"]))} if name == "conversations" and group["dir"] else {}
            config[name] = {key: value for key, value in (group | paths).items() if key != _OF_A_RUN.get(name)}
    return config


def _changes(config: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _changes(value, base[key]) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in config.items()
        if key not in base or value != base[key]
    }
