"""From what `pack.path` says to a GGUF file on disk."""

import hashlib
import re
from pathlib import Path

from strata.errors import StrataError
from strata.paths import cached

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate(source: str) -> Path:
    """A GGUF file, a folder with one, a folder with a Hugging Face checkpoint, or a Hub id.

    A checkpoint is converted once. After that, nothing touches the network.
    """
    path = Path(source).expanduser()
    if path.is_file():
        return path.absolute()
    if path.is_dir():
        return _in_folder(path.absolute())
    if _HUB_ID.fullmatch(source) and path.suffix.lower() != ".gguf":
        return cached(f"models/{source.replace('/', '--')}-Q8_0.gguf", lambda to: _convert(_download(source), to))
    raise StrataError(f"{path.absolute()} does not exist. Set pack.path to a GGUF file, a folder or a Hub id.")


def _in_folder(folder: Path) -> Path:
    files = sorted(folder.glob("*.gguf"))
    if len(files) == 1:
        return files[0]
    if files:
        raise StrataError(f"{folder} holds several GGUF files. Name one: {', '.join(file.name for file in files)}.")
    if not (folder / "config.json").exists():
        raise StrataError(f"{folder} holds neither a GGUF file nor a Hugging Face checkpoint (config.json).")
    state = [
        (str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(folder.iterdir()) if file.is_file()
    ]
    key = hashlib.sha256(repr(state).encode()).hexdigest()[:16]
    return cached(f"models/{folder.name}-{key}-Q8_0.gguf", lambda to: _convert(folder, to))


def _download(repo: str) -> Path:
    from huggingface_hub import snapshot_download

    from strata.pack.convert import read_config

    def fetch(*patterns: str) -> Path:
        try:
            return Path(snapshot_download(repo, allow_patterns=list(patterns)))
        except Exception as error:  # the HTTP client's errors share no base class with the Hub's
            reason = next(iter(str(error).splitlines()), type(error).__name__)
            raise StrataError(f"pack.path={repo} is no local path, and downloading it failed: {reason}") from error

    read_config(fetch("config.json"))  # refuse another architecture before fetching its weights
    return fetch("*.json", "*.jinja", "*.safetensors")


def _convert(folder: Path, target: Path) -> None:
    from strata.pack.convert import convert  # the gguf package is slow to import

    convert(folder, target)
