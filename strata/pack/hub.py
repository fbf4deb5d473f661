"""Downloads from the Hugging Face Hub, into its usual cache, which other programs share."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants

from strata.errors import StrataError, first_line
from strata.pack.split import part_paths


def fetch_gguf(repo: str, name: str) -> Path:
    """The first part of that file, once all parts are there. If they already are, the Hub is not asked."""
    folder = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    parts = part_paths(Path(name))
    complete = [snapshot for snapshot in folder.glob("snapshots/*") if all((snapshot / p).exists() for p in parts)]
    if complete:
        return max((snapshot / parts[0] for snapshot in complete), key=lambda link: link.lstat().st_mtime_ns)

    from huggingface_hub import hf_hub_download

    for part in parts:
        with _explaining(f"Cannot download hf://{repo}/{part}"):
            _fetch_blob(repo, str(part), folder / "blobs")
    # This links the blobs into a snapshot. It comes last, so that all parts are of one revision.
    with _explaining(f"Cannot download hf://{repo}/{name}"):
        links = [Path(hf_hub_download(repo, str(part))) for part in parts]
    return links[0]


def fetch_checkpoint(repo: str) -> Path:
    from huggingface_hub import snapshot_download

    from strata.pack.convert import read_config

    def fetch(*patterns: str) -> Path:
        with _explaining(f"pack.path={repo} is no local path, and downloading it failed"):
            return Path(snapshot_download(repo, allow_patterns=list(patterns)))

    folder = fetch("config.json")
    if not (folder / "config.json").exists():
        raise StrataError(f"{repo} holds no checkpoint. Name one of its GGUF files: pack.path=hf://{repo}/<file>.gguf")
    read_config(folder)  # refuse another architecture before fetching its weights
    return fetch("*.json", "*.jinja", "*.safetensors")


def _fetch_blob(repo: str, name: str, blobs: Path) -> None:
    """hf_hub_download discards an interrupted download. This keeps it, and the next run goes on from there."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    remote = get_hf_file_metadata(hf_hub_url(repo, name))
    sha256, size = remote.etag or "", remote.size or 0
    if not re.fullmatch("[0-9a-f]{64}", sha256) or not 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        return  # a small file kept in Git, or one so large that only hf_hub_download's Xet client can get it
    blob, partial = blobs / sha256, blobs / f"{sha256}.incomplete"
    blobs.mkdir(parents=True, exist_ok=True)
    lock = Path(constants.HF_HUB_CACHE, ".locks", blobs.parent.name, f"{sha256}.lock")  # the one hf_hub_download takes
    with FileLock(lock):
        if blob.exists():
            return
        with partial.open("a+b") as file:
            if file.tell() < size:
                url, headers = hf_hub_url(repo, name, revision=remote.commit_hash), build_hf_headers()
                http_get(
                    url, file, resume_size=file.tell(), expected_size=size, headers=headers, displayed_filename=name
                )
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
    except Exception as error:  # the HTTP client's errors share no base class with the Hub's
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status == 404:
            remedy = "Check the name."
        elif status in (401, 403):
            remedy = "Check the name, and for a gated or private repository run `hf auth login`."
        else:
            remedy = "Run again to go on with it."
        raise StrataError(f"{failure}: {first_line(error)} {remedy}") from error
