"""Downloads from the Hugging Face Hub, into its usual cache, which other programs share."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub as hub
from filelock import FileLock
from huggingface_hub import constants, file_download, utils

from strata.errors import StrataError, first_line
from strata.pack import quants
from strata.pack.checkpoint import read_config, read_json, split_of
from strata.pack.proxies import proxy_advice
from strata.pack.receipts import Receipt
from strata.pack.split import part_paths
from strata.platform import shell
from strata.platform.paths import DISK_FULL, cache_dir, rename, replacing, require_room
from strata.platform.progress import in_progress

# The library reads its variable when it is imported, which may have been before this.
constants.HF_HUB_DISABLE_TELEMETRY |= "HF_HUB_DISABLE_TELEMETRY" not in os.environ

_log = logging.getLogger(__name__)
_SHARD_INDEX = "model.safetensors.index.json"
_LISTING_S = 10


def fetch_quant(repo: str, quant: str) -> Path:
    """The choice is noted, since the cached files alone cannot show that the Hub has no better match."""
    if isinstance(found := find_quant(repo, quant), Path):
        return found
    path, note = fetch_gguf(repo, found), quant_note(repo, quant)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        with replacing(note) as partial:
            partial.write_text(found, "utf-8")
    return path


def find_quant(repo: str, quant: str) -> Path | str:
    """Returns the cached file, or else its name on the Hub."""
    with suppress(OSError, ValueError):
        if path := cached_gguf(repo, quants.matching([quant_note(repo, quant).read_text("utf-8")], quant)):
            return path
    try:
        with explaining(f"Cannot list the files of {repo}"):
            names = _listing(repo)
    except StrataError:
        with explaining(f"Cannot look for {repo} in the cache"):  # Another program may have fetched it.
            names = cached_names(repo)
        if path := cached_gguf(repo, quants.matching(names, quant)):
            return path
        raise
    if not (found := quants.matching(names, quant)):
        remedy = quants.choices(repo, names) or f"It has no GGUF model at all. For a checkpoint, name {repo} alone."
        raise StrataError(f"{repo} has no quantisation {quant}. {remedy}")
    _log.info(
        f"{repo}:{quant} is hf://{repo}/{found[0]}." + f" It also matches {', '.join(found[1:])}." * (len(found) > 1)
    )
    return found[0]


def quant_note(repo: str, quant: str) -> Path:
    return cache_dir() / "quants" / repo / quant.upper()


def fetch_gguf(repo: str, name: str) -> Path:
    """Returns the file's first part once all parts are there. If they already are, the Hub is not asked."""
    if path := cached_gguf(repo, [name]):
        return path
    first, *others = parts = [part.as_posix() for part in part_paths(Path(name))]
    for part in parts:
        with explaining(f"Cannot download hf://{repo}/{part}"):
            _fetch_blob(repo, part)
    # This links the blobs into a snapshot. The first part fixes the revision, so that no two are mixed.
    with explaining(f"Cannot download hf://{repo}/{name}"), in_progress(f"Downloading {name}", has_bar=True):
        link = hub.hf_hub_download(repo, first)
        for part in others:
            hub.hf_hub_download(repo, part, revision=_snapshot_of(link, first).name)
    return Path(link)


def fetch_checkpoint(repo: str) -> Path:
    failure = f"pack.path={repo} is no local path, and downloading it failed"
    refuse_only_gguf(repo)
    with explaining(failure):
        folder = Path(hub.snapshot_download(repo, allow_patterns=["config.json", "tokenizer.json", _SHARD_INDEX]))
    if not (folder / "config.json").exists():
        raise StrataError(f"{repo} holds neither a checkpoint (config.json) nor a GGUF model.")
    split_of(folder, read_config(folder)["model_type"])  # These refuse another model before its weights are fetched.
    shards = _shards(folder)
    with explaining(failure):
        for name in shards:
            if not isinstance(hub.try_to_load_from_cache(repo, name), str):
                _fetch_blob(repo, name)
        return Path(hub.snapshot_download(repo, allow_patterns=["*.json", "*.jinja", *shards]))


def cached_checkpoint(repo: str) -> Path | None:
    """Returns the folder of a checkpoint that is already downloaded, without asking the Hub."""
    with explaining(f"Cannot look for {repo} in the cache"):
        folder = _cached_snapshot(repo, ["config.json", "tokenizer.json"])
    return folder if folder and all((folder / name).exists() for name in _shards(folder)) else None


def refuse_only_gguf(repo: str) -> None:
    """A repository of GGUF files may well have a config.json too."""
    try:
        names = _listing(repo)
    except Exception:  # The download will say what is wrong.
        return
    if not {"model.safetensors", _SHARD_INDEX} & set(names) and (remedy := quants.choices(repo, names)):
        raise StrataError(f"{repo} holds GGUF files, and no checkpoint. {remedy}")


def _listing(repo: str) -> list[str]:
    return [file.rfilename for file in hub.model_info(repo, timeout=_LISTING_S).siblings or []]


def cached_names(repo: str) -> list[str]:
    snapshots = folder_of(repo).glob("snapshots/*")
    return [file.relative_to(snapshot).as_posix() for snapshot in snapshots for file in snapshot.rglob("*.gguf")]


def cached_gguf(repo: str, names: list[str]) -> Path | None:
    """Returns the first part of the first of those models that is all there."""
    for name in names:
        parts = [part.as_posix() for part in part_paths(Path(name))]
        with explaining(f"Cannot look for hf://{repo}/{name} in the cache"):
            if snapshot := _cached_snapshot(repo, parts):
                return snapshot / parts[0]
    return None


def _shards(folder: Path) -> list[str]:
    if not (index := folder / _SHARD_INDEX).exists():
        return ["model.safetensors"]
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(re.fullmatch(r"[\w.-]+", str(name)) for name in names.values()):
        raise StrataError(f"{index} is damaged: its weight_map must name files in its own folder.")
    return sorted(set(map(str, names.values())))


def _cached_snapshot(repo: str, names: list[str]) -> Path | None:
    """Returns the folder of one revision that has all those files."""
    for revision in _revisions_of_main(repo):
        paths = [hub.try_to_load_from_cache(repo, name, revision=revision) for name in names]
        if all(isinstance(path, str) for path in paths):
            return _snapshot_of(str(paths[0]), names[0])
    return None


def _revisions_of_main(repo: str) -> Iterator[str]:
    """Yields main, and then the revisions that it has left, newest first. Fetching any one file moves main."""
    yield "main"
    if not folder_of(repo).exists():
        return  # The scan would read every repository.
    for cached in hub.scan_cache_dir(folder_of(repo).parent).repos:
        if (cached.repo_type, cached.repo_id) == ("model", repo) and "main" in cached.refs:
            newest_first = sorted(cached.revisions, key=lambda revision: -revision.last_modified)
            yield from (revision.commit_hash for revision in newest_first if not revision.refs)


def _snapshot_of(path: str, name: str) -> Path:
    return Path(path).parents[name.count("/")]


def folder_of(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, file_download.repo_folder_name(repo_id=repo, repo_type="model"))


def blob_lock(repo: str, sha256: str) -> FileLock:
    """hf_hub_download takes it too."""
    return FileLock(Path(constants.HF_HUB_CACHE, ".locks", folder_of(repo).name, f"{sha256}.lock"))


def _fetch_blob(repo: str, name: str) -> None:
    """hf_hub_download discards an interrupted download. This keeps it, and the next run goes on from there."""
    remote, blobs = hub.get_hf_file_metadata(hub.hf_hub_url(repo, name)), folder_of(repo) / "blobs"
    sha256, size, commit = remote.etag or "", remote.size or 0, remote.commit_hash or ""
    if not re.fullmatch("[0-9a-f]{64}", sha256) or not size or not commit.isalnum():
        return  # It is a small file, which Git itself stores.
    blob, partial = blobs / sha256, blobs / f"{sha256}.incomplete"
    in_snapshot = folder_of(repo) / "snapshots" / commit / name
    blobs.mkdir(parents=True, exist_ok=True)
    with blob_lock(repo, sha256):
        for leftover in blobs.glob(f"{sha256}.*.incomplete"):  # A killed hf_hub_download leaves these.
            leftover.unlink()
        if blob.exists() or in_snapshot.exists():
            return
        require_room(blobs, size - (partial.stat().st_size if partial.exists() else 0), name, "HF_HOME")
        if size > constants.MAX_HTTP_DOWNLOAD_SIZE:
            return  # Only hf_hub_download's Xet client can get it.
        Receipt(repo, sha256, name).save()
        with partial.open("a+b") as file:
            if file.tell() < size:
                url = hub.hf_hub_url(repo, name, revision=commit)
                headers = utils.build_hf_headers()  # type: ignore[attr-defined]
                with in_progress(f"Downloading {name}", lambda: os.fstat(file.fileno()).st_size / size, has_bar=True):
                    file_download.http_get(
                        url, file, resume_size=file.tell(), expected_size=size, headers=headers, displayed_filename=name
                    )
            file.flush()
            with in_progress(f"Checking {name}"):
                os.fsync(file.fileno())
                file.seek(0)
                intact = hashlib.file_digest(file, "sha256").hexdigest() == sha256
        if not intact:
            partial.unlink()
            raise StrataError(f"hf://{repo}/{name} arrived without the Hub's checksum, and was deleted. Run again.")
        # Where it cannot link a blob, hf_hub_download would copy it and keep both.
        whole = blob if file_download.are_symlinks_supported(blobs.parent) else in_snapshot
        whole.parent.mkdir(parents=True, exist_ok=True)
        rename(partial, whole)
        Receipt(repo, sha256, name, whole.stat().st_mtime_ns).save()


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except StrataError:
        raise
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status == 404:
            remedy = "Check the name."
        elif status in (401, 403):
            remedy = f"Check the name, and for a gated or private repository run `{shell.program('hf')} auth login`."
        elif getattr(error, "errno", None) in DISK_FULL:
            remedy = "Make room and run again to go on with it, or choose another disk with HF_HOME."
        elif constants.HF_HUB_OFFLINE:
            remedy = "Unset HF_HUB_OFFLINE to download it."
        elif status in (None, 407, 502, 503, 504) and (advice := proxy_advice(constants.ENDPOINT)):
            remedy = advice
        else:
            remedy = "Run again to go on with it."
        raise StrataError(f"{failure}: {first_line(error)} {remedy}") from error
