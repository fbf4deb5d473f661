"""Downloads from the Hugging Face Hub, into its usual cache, which other programs share."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants

from strata.errors import StrataError, first_line
from strata.pack.checkpoint import read_config, read_json
from strata.pack.split import part_paths
from strata.paths import DISK_FULL, require_room

# The library reads its variable when it is imported, which may have been before this.
constants.HF_HUB_DISABLE_TELEMETRY |= "HF_HUB_DISABLE_TELEMETRY" not in os.environ

_SHARD_INDEX = "model.safetensors.index.json"


def fetch_gguf(repo: str, name: str) -> Path:
    """The first part of that file, once all parts are there. If they already are, the Hub is not asked."""
    folder, parts = _folder_of(repo), part_paths(Path(name))
    complete = [snapshot for snapshot in folder.glob("snapshots/*") if all((snapshot / p).exists() for p in parts)]
    if complete:
        return max((snapshot / parts[0] for snapshot in complete), key=lambda link: link.lstat().st_mtime_ns)

    from huggingface_hub import hf_hub_download

    for part in parts:
        with _explaining(f"Cannot download hf://{repo}/{part}"):
            _fetch_blob(repo, str(part))
    # This links the blobs into a snapshot. It comes last, so that all parts are of one revision.
    with _explaining(f"Cannot download hf://{repo}/{name}"):
        links = [Path(hf_hub_download(repo, str(part))) for part in parts]
    return links[0]


def fetch_checkpoint(repo: str) -> Path:
    from huggingface_hub import snapshot_download

    failure = f"pack.path={repo} is no local path, and downloading it failed"

    def fetch(*patterns: str) -> Path:
        with _explaining(failure):
            return Path(snapshot_download(repo, allow_patterns=list(patterns)))

    folder = fetch("config.json", _SHARD_INDEX)
    if not (folder / "config.json").exists():
        raise StrataError(f"{repo} holds no checkpoint. Name one of its GGUF files: pack.path=hf://{repo}/<file>.gguf")
    read_config(folder)  # refuse another architecture before fetching its weights
    with _explaining(failure):
        shards = read_json(folder / _SHARD_INDEX)["weight_map"].values() if (folder / _SHARD_INDEX).exists() else []
        for name in sorted(set(shards)) or ["model.safetensors"]:
            if not (folder / name).exists():
                _fetch_blob(repo, name)
    return fetch("*.json", "*.jinja", "*.safetensors")


def _folder_of(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _fetch_blob(repo: str, name: str) -> None:
    """hf_hub_download discards an interrupted download. This keeps it, and the next run goes on from there."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    remote, blobs = get_hf_file_metadata(hf_hub_url(repo, name)), _folder_of(repo) / "blobs"
    sha256, size = remote.etag or "", remote.size or 0
    if not re.fullmatch("[0-9a-f]{64}", sha256) or not size:
        return  # a small file, kept in Git
    blob, partial = blobs / sha256, blobs / f"{sha256}.incomplete"
    blobs.mkdir(parents=True, exist_ok=True)
    lock = Path(constants.HF_HUB_CACHE, ".locks", blobs.parent.name, f"{sha256}.lock")  # the one hf_hub_download takes
    with FileLock(lock):
        for litter in blobs.glob(f"{sha256}.*.incomplete"):  # of a killed hf_hub_download
            litter.unlink()
        if blob.exists():
            return
        require_room(blobs, size - (partial.stat().st_size if partial.exists() else 0), name, "HF_HOME")
        if size > constants.MAX_HTTP_DOWNLOAD_SIZE:
            return  # only hf_hub_download's Xet client can get it
        with partial.open("a+b") as file:
            if file.tell() < size:
                url, headers = hf_hub_url(repo, name, revision=remote.commit_hash), build_hf_headers()
                http_get(
                    url, file, resume_size=file.tell(), expected_size=size, headers=headers, displayed_filename=name
                )
            file.flush()
            os.fsync(file.fileno())
            file.seek(0)
            intact = hashlib.file_digest(file, "sha256").hexdigest() == sha256
        if not intact:
            partial.unlink()
            raise OSError("what arrived does not have the Hub's checksum, and was deleted")
        partial.replace(blob)


@contextmanager
def _explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except StrataError:
        raise
    except Exception as error:  # the HTTP client's errors share no base class with the Hub's
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status == 404:
            remedy = "Check the name."
        elif status in (401, 403):
            remedy = "Check the name, and for a gated or private repository run `hf auth login`."
        elif getattr(error, "errno", None) in DISK_FULL:
            remedy = "Make room and run again to go on with it, or choose another disk with HF_HOME."
        else:
            remedy = "Run again to go on with it."
        raise StrataError(f"{failure}: {first_line(error)} {remedy}") from error
