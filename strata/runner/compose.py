"""From a command line to its arms, through Hydra. A typo fails here, before anything loads."""

import difflib
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from strata.errors import StrataError
from strata.paths import shipped, user_path
from strata.runner.schema import Config, default_keys, register_schemas
from strata.runner.sweep_keys import SWEEP_KEYS

_ROUNDS_OF_A_SWEEP = 4
_HYDRA_KEYS = ("hydra.job.env_set", "hydra.searchpath", "hydra.mode")  # the others would have no effect

register_schemas()


@dataclass(frozen=True)
class Arm:
    name: str
    config: dict[str, Any]  # resolved, without SWEEP_KEYS
    environment: dict[str, str]


@dataclass(frozen=True)
class SweepRequest:
    overrides: list[str]
    arms: list[Arm]
    names_arms: bool  # false if the overrides are SWEEP_KEYS alone
    multirun: bool
    repeats: int | None
    resume: Path | None
    runs: Path

    @property
    def rounds(self) -> int:
        return self.repeats or (_ROUNDS_OF_A_SWEEP if self.multirun else 1)

    def as_yaml(self) -> str:
        return "---\n".join(f"# {arm.name}\n{OmegaConf.to_yaml(arm.config)}" for arm in self.arms)


def flatten(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def compose_request(overrides: list[str], multirun: bool, config_dir: Path | None = None) -> SweepRequest:
    search = []
    if config_dir:
        if not config_dir.is_dir():
            raise StrataError(f"--config-dir {config_dir} is not a folder.")
        search = [f"hydra.searchpath=[{_quoted(f'file://{config_dir.absolute()}')}]"]

    @cache
    def composed(*choice: str) -> DictConfig:
        return compose("config", [*search, *choice], return_hydra_config=True)

    try:
        with initialize_config_dir(str(shipped("conf")), job_name="strata", version_base="1.3"):
            choices = _choices(overrides)
            hydra = composed(*(values[0] for values in choices.values())).hydra
            multirun = multirun or hydra.mode == RunMode.MULTIRUN
            choices = _choices([f"{key}={value}" for key, value in (hydra.sweeper.params or {}).items()]) | choices
            swept = [key for key, values in choices.items() if len(values) > 1]
            _check_swept(swept, multirun)
            arms, seen = [], Counter[str]()
            for choice in itertools.product(*choices.values()):
                config, environment = _resolved(composed(*choice))
                name = ",".join(value for key, value in zip(choices, choice, strict=True) if key in swept) or "default"
                seen[name] += 1
                sweep = {key: config.pop(key) for key in SWEEP_KEYS}
                arms.append(Arm(name if seen[name] == 1 else f"{name} ({seen[name]})", config, environment))
    except (HydraException, OmegaConfBaseException) as error:
        raise StrataError(_explain(error)) from error

    if sweep["repeats"] is not None and sweep["repeats"] < 1:
        raise StrataError(f"repeats is {sweep['repeats']}; it must be at least 1.")
    return SweepRequest(
        overrides=overrides,
        arms=arms,
        names_arms=not choices.keys() <= set(SWEEP_KEYS),
        multirun=multirun,
        repeats=sweep["repeats"],
        resume=user_path(sweep["resume"]) if sweep["resume"] else None,
        runs=user_path(sweep["runs"]),
    )


def _choices(overrides: list[str]) -> dict[str, list[str]]:
    """For each key, the one or more overrides that it stands for."""
    choices = {}
    for override in map(_parse, overrides):
        key = override.get_key_element()
        if re.match(r"hydra[./]", override.key_or_group) and not override.key_or_group.startswith(_HYDRA_KEYS):
            raise StrataError(f"{override.key_or_group} has no effect here. `runs` sets the output folder.")
        if not override.is_sweep_override():
            choices[key] = [str(override.input_line)]
        elif override.is_discrete_sweep():
            choices[key] = [f"{key}={value}" for value in override.sweep_string_iterator()]
        else:
            raise StrataError(f"{override.input_line} is a continuous sweep. List its values: {key}=a,b.")
    return choices


def _parse(text: str) -> Override:
    parser = OverridesParser.create()
    key, equals, value = text.partition("=")
    try:
        return parser.parse_overrides([text])[0]
    except HydraException as error:
        if equals and key in ("pack.path", "workload.path", "resume", "runs"):
            # Hydra wants quotes around a path in another script, say.
            paths = [value] if user_path(value).exists() else value.split(",")
            return parser.parse_overrides([f"{key}={','.join(map(_quoted, paths))}"])[0]
        raise StrataError(f"Cannot read `{text}`. An override looks like key=value, and a sweep key=a,b.") from error


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _check_swept(swept: list[str], multirun: bool) -> None:
    for key in swept:
        if key in SWEEP_KEYS:
            raise StrataError(f"{key} belongs to the whole sweep, so it takes one value.")
        if not multirun:
            raise StrataError(f"{key} has several values. Add -m to sweep over them.")


def _resolved(composed: DictConfig) -> tuple[dict[str, Any], dict[str, str]]:
    own = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    # A second pass through the schema catches keys that `+` has added.
    checked = OmegaConf.merge(OmegaConf.structured(Config), OmegaConf.to_container(own))
    config = OmegaConf.to_object(checked)
    assert isinstance(config, Config)
    for name in composed.hydra.job.env_set:
        if hasattr(config, name):
            raise StrataError(f"hydra.job.env_set.{name} would have no effect. Set the key {name} itself.")
    return asdict(config), {str(name): str(value) for name, value in composed.hydra.job.env_set.items()}


def _explain(error: Exception) -> str:
    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    text = str(cause).splitlines()[0]
    if isinstance(error, MissingConfigException):
        options = [option for option in error.options or [] if not option.endswith("_schema")]
        return f"There is no config {error.missing_cfg_file}." + (
            f" Choose from: {', '.join(options)}." * bool(options)
        )
    key = getattr(cause, "full_key", None)
    if key and re.match(r"Key '.*' (is )?not in ", text):
        schema = default_keys()
        similar = [name for name in difflib.get_close_matches(key, [*schema, *dict(flatten(schema))], 1) if name != key]
        hint = f"Did you mean {similar[0]}?" if similar else "`strata-run --cfg job` lists the keys."
        return f"There is no config key {key} here. {hint}"
    return f"Bad value for {key}: {text}" if key else f"Cannot compose the config: {text}"
