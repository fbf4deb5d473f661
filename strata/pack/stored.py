"""Lists the models in strata's cache and in Hugging Face's, and deletes the files that strata itself put there."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import Timeout
from huggingface_hub import constants

from strata.errors import StrataError
from strata.pack import conversions, hub, quants
from strata.pack.locate import Address, address_of
from strata.pack.receipts import Receipt, receipts
from strata.pack.split import part_paths
from strata.platform import shell
from strata.platform.paths import cache_dir, user_path

_SYNTHETIC = re.compile(r"(mtp-)?synthetic-v\d+-[\w-]+\.gguf")


@dataclass
class Stored:
    name: str  # Every command takes it as the model.
    address: Address | None = None
    path: Path | None = None  # It is the file to open, and None until all parts are there.
    own: list[Path] = field(default_factory=list)  # strata has written these. A link comes before its target.
    foreign: list[Path] = field(default_factory=list)
    receipts: list[Receipt] = field(default_factory=list)


def stored_models() -> list[Stored]:
    files = {file: str(file) for file in (cache_dir() / "models").glob("*.gguf") if _SYNTHETIC.fullmatch(file.name)}
    models: dict[str, Stored] = {}
    for file, name in (files | conversions.all_cached()).items():
        if file.is_file() and not file.is_symlink():
            address = None if name == str(file) else Address(name)
            models.setdefault(name, Stored(name, address, file)).own.append(file)
    for folder in Path(constants.HF_HUB_CACHE).glob("models--*--*"):
        repo = folder.name.removeprefix("models--").replace("--", "/", 1)
        if shards := [receipt.name for receipt in receipts(repo) if receipt.name.endswith(".safetensors")]:
            _add_files(models.setdefault(repo, Stored(repo, Address(repo))), repo, shards)
        models |= {model.name: model for model in _gguf_models(repo)}
    return sorted((each for each in models.values() if each.own or each.foreign), key=lambda each: each.name.lower())


def size_of(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in {file.resolve() for file in files} if file.is_file())


def find_removable(source: str) -> Stored:
    if not (model := _find(source)).own:
        assert model.address
        raise StrataError(
            f"strata has no note of downloading {model.name}, and other programs share Hugging Face's cache, so it "
            f"stays. `{shell.program('hf')} cache rm model/{model.address.repo}` deletes that whole repository."
        )
    return model


def _find(source: str) -> Stored:
    """Takes a name as it is listed, or as it was given to download the model. It never guesses."""
    models, address = stored_models(), address_of(source)
    if address and address.quant:
        with suppress(OSError, ValueError):
            address = Address(address.repo, hub.quant_note(address.repo, address.quant).read_text("utf-8"))
    for model in models:
        if model.name == source or (_is_at(model, address) if address else user_path(source) in model.own):
            return model
    if not address and os.path.lexists(user_path(source)):
        raise StrataError(f"strata did not download or write {source}, so it does not delete it.")
    similar = [model.name for model in models if address and model.address and model.address.repo == address.repo]
    remedy = f"Name one of: {', '.join(similar)}." if similar else "`strata-models list` shows those that are."
    raise StrataError(f"{source} is not among the stored models. {remedy}")


def remove(model: Stored) -> int:
    """Deletes its own files, and returns the bytes that this has freed."""
    with ExitStack() as locks:
        for receipt in model.receipts:
            try:
                locks.enter_context(hub.blob_lock(receipt.repo, receipt.sha256).acquire(timeout=0))
            except Timeout:
                raise StrataError(f"{model.name} is being downloaded. Stop that first.") from None
        freed = size_of(model.own)
        for file in [*model.own, *(receipt.path for receipt in model.receipts)]:
            file.unlink(missing_ok=True)
    return freed


def _is_at(model: Stored, address: Address) -> bool:
    if not model.address or model.address.repo != address.repo:
        return False
    if address.file:
        return model.address.file == part_paths(Path(address.file))[0].as_posix()
    return model.address.quant == address.quant.upper() and bool(address.quant) == bool(model.address.file)


def _gguf_models(repo: str) -> Iterator[Stored]:
    """A model goes by its quantisation if no other of its repository has the same."""
    names = [*hub.cached_names(repo), *(receipt.name for receipt in receipts(repo))]
    firsts = sorted({part_paths(Path(name))[0].as_posix() for name in names if quants.GGUF_NAME.fullmatch(name)})
    tags = {first: quants.tag_of(first) for first in firsts}
    for first, tag in tags.items():
        quant = tag * (list(tags.values()).count(tag) == 1)
        model = Stored(f"{repo}:{quant}" if quant else f"hf://{repo}/{first}", Address(repo, first, quant))
        parts = [part.as_posix() for part in part_paths(Path(first))]
        whole = (each for each in _snapshots(repo) if all((each / part).is_file() for part in parts))
        model.path = next((snapshot / first for snapshot in whole), None)
        _add_files(model, repo, parts)
        yield model


def _add_files(model: Stored, repo: str, names: list[str]) -> None:
    """Sorts the files of those names, in every revision, into strata's own and the others."""
    blobs, snapshots = hub.folder_of(repo) / "blobs", _snapshots(repo)
    everything = [file for snapshot in snapshots for file in snapshot.rglob("*") if file.is_file()]
    named = [file for file in everything if any(file == each / name for each in snapshots for name in names)]
    needed = {file.resolve() for file in everything if file not in named}  # Equal files share one blob.
    for receipt in (receipt for receipt in receipts(repo) if receipt.name in names):
        model.receipts.append(receipt)
        # Where there can be no links, the download itself is in the snapshot.
        for file in [blobs / receipt.sha256, *(file for file in named if file.name == Path(receipt.name).name)]:
            is_unchanged = file.is_file() and file.lstat().st_mtime_ns == receipt.modified_ns
            if is_unchanged and not file.is_symlink() and file.resolve() not in needed:
                model.own += [*(link for link in named if link.is_symlink() and link.samefile(file)), file]
        if receipt.modified_ns is None and (partial := blobs / f"{receipt.sha256}.incomplete").is_file():
            model.own.append(partial)
    model.foreign += [file for file in named if file not in model.own]


def _snapshots(repo: str) -> list[Path]:
    return sorted(hub.folder_of(repo).glob("snapshots/*"))
