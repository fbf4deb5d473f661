"""Writes overrides as an experiment file."""

from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from strata.paths import replacing, shipped


def write_experiment(path: Path, overrides: list[str], note: str, config_dir: Path | None) -> None:
    groups, config = [], OmegaConf.create()
    for override in OverridesParser.create().parse_overrides(overrides):
        key, value = override.key_or_group, override.value()
        if (shipped("conf") / key).is_dir():
            groups.append({f"override /{key}": value})
        elif config_dir and (config_dir / key).is_dir():
            groups.append({f"/{key}": value})
        else:
            OmegaConf.update(config, key, value)
    groups.sort(key=lambda group: next(iter(group)).startswith("override"))  # Hydra wants those last
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        document = OmegaConf.merge({"defaults": groups} if groups else {}, config)
        partial.write_text(f"# @package _global_\n# {note}\n{OmegaConf.to_yaml(document)}", encoding="utf-8")
