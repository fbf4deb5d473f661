"""Where shipped and cached files are, and how a file is written whole or not at all."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from strata.errors import StrataError


def shipped(folder: str) -> Path:
    """`conf` or `kernels`: beside the package in a checkout, inside it in a wheel."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


def user_path(text: str) -> Path:
    """Absolute, with links left as they are. A `~name` that is no user stays part of the path."""
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (pathlib's raises)


def cache_dir() -> Path:
    if chosen := os.environ.get("STRATA_CACHE_DIR"):
        return user_path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "strata"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which becomes `path` if all goes well. One writer at a time."""
    partial = path.with_name(path.name + ".partial")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cached(name: str, build: Callable[[Path], object]) -> Path:
    """The cache's file of that name. If it is absent, one process builds it while the others wait."""
    path = cache_dir() / name
    if path.exists():
        return path
    from filelock import FileLock  # slow to import, and a cached start has no use for it

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(path.name + ".lock")):
            if not path.exists():
                with replacing(path) as partial:
                    build(partial)
    except OSError as error:
        raise StrataError(f"Cannot make {path}: {error}. STRATA_CACHE_DIR chooses another cache folder.") from error
    return path
