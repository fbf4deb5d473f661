"""Reads Hydra overrides: those of the command line, and the named sets in `arms`."""

import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from strata.errors import StrataError
from strata.paths import user_path
from strata.runner.config.sweep_keys import SWEEP_KEYS

_HYDRA_KEYS = ("hydra.job.env_set", "hydra.searchpath", "hydra.mode")  # the others would have no effect
_PATH_KEY = re.compile(r".*\.path|pack\.(save_)?profile|engine\.(bin|trace)|resume|runs")


def choices_of(overrides: list[str]) -> dict[str, list[str]]:
    """For each key, the one or more overrides that it stands for."""
    choices = {}
    for override in map(_parse, overrides):
        key = override.get_key_element()
        name = key.lstrip("+~")
        if re.match(r"hydra[./]", name) and not (name.startswith(_HYDRA_KEYS) or is_launcher_key(name)):
            raise StrataError(f"{name} has no effect here. `runs` sets the output folder.")
        if not override.is_sweep_override():
            choices[name] = [str(override.input_line)]
        elif override.is_discrete_sweep():
            choices[name] = [f"{key}={value}" for value in override.sweep_string_iterator()]
        else:
            raise StrataError(f"{override.input_line} is a continuous sweep. List its values: {key}=a,b.")
    return choices


def is_launcher_key(key: str) -> bool:
    return key.startswith(("hydra/launcher", "hydra.launcher."))


def is_sweep_key(key: str) -> bool:
    return key.partition(".")[0] in SWEEP_KEYS or is_launcher_key(key)


def named_sets(entries: list[Any], defined: list[Any]) -> dict[str, dict[str, str]]:
    """The override for each key of each entry of `arms`. A bare name picks one of those that the files define."""
    known = dict(_named_set(entry) for entry in defined if isinstance(entry, dict))
    sets: dict[str, dict[str, str]] = {}
    for entry in entries:
        if isinstance(entry, dict | list):
            name, overrides = _named_set(entry)
        elif (name := str(entry)) in known:
            overrides = known[name]
        else:
            remedy = f"Choose from: {', '.join(known)}." if known else "Give {name: ..., overrides: [...]}."
            raise StrataError(f"No config file defines the arm {name}. {remedy}")
        if name in sets:
            raise StrataError(f"arms has two arms named {name}. Rename one.")
        sets[name] = overrides
    return sets


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _named_set(entry: Any) -> tuple[str, dict[str, str]]:
    shaped = isinstance(entry, dict) and entry.keys() <= {"name", "overrides"} and entry.get("name") not in (None, "")
    if not shaped or not isinstance(overrides := entry.get("overrides", []), list):
        raise StrataError(f"arms has the entry {entry}. An entry looks like {{name: a, overrides: ['key=value']}}.")
    choices = choices_of([str(override) for override in overrides])
    for key, values in choices.items():
        if is_sweep_key(key):
            raise StrataError(f"The arm {entry['name']} sets {key}, which belongs to the whole sweep. Move it out.")
        if len(values) > 1:
            raise StrataError(f"The arm {entry['name']} gives {key} several values. Make an arm of each.")
    return str(entry["name"]), {key: value for key, [value] in choices.items()}


def _parse(text: str) -> Override:
    parser = OverridesParser.create()
    key, equals, value = text.partition("=")
    try:
        return parser.parse_overrides([text])[0]
    except HydraException as error:
        if equals and _PATH_KEY.fullmatch(key):
            # Hydra wants quotes around a path in another script, say.
            paths = [value] if user_path(value).exists() else value.split(",")
            return parser.parse_overrides([f"{key}={','.join(map(quoted, paths))}"])[0]
        raise StrataError(f"Cannot read `{text}`. An override looks like key=value, and a sweep key=a,b.") from error
