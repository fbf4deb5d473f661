"""hf:// paths, through the real client and a mock Hub on loopback."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from strata.errors import StrataError
from strata.pack.pack import Pack
from strata.pack.sources import locate
from tests.test_split import split

CHUNK = 4096
# The client reads its settings when it is imported, so each run is a process.
LOCATE = f"""
import sys
from huggingface_hub import constants
from strata.errors import StrataError
from strata.pack.sources import locate
constants.DOWNLOAD_CHUNK_SIZE = {CHUNK}
try:
    print(locate(sys.argv[1]))
except StrataError as error:
    print(error)
"""


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests += 1
        content = self.server.files.get(self.path.split("/", 5)[-1])  # /owner/repo/resolve/revision/name
        if content is None or (self.command == "GET" and not self.server.allowance):
            self.send_error(404 if content is None else 400)
            return None
        first = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        self.send_response(206 if first else 200)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content) - first))
        if first:
            self.send_header("Content-Range", f"bytes {first}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        return content[first:]

    def do_GET(self):
        body = (self.do_HEAD() or b"")[: self.server.allowance]
        self.server.allowance -= len(body)
        self.server.sent += len(body)
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    """Fails after `allowance` bytes."""

    def __init__(self, parts, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.parts, self.home = parts, home
        self.files = {f"Q8_0/{part.name}": part.read_bytes() for part in parts}
        self.total = sum(map(len, self.files.values()))
        self.requests, self.sent, self.allowance = 0, 0, sys.maxsize

    def locate(self, name):
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(self.home)}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", LOCATE, f"hf://owner/repo/Q8_0/{name}"]
        return subprocess.check_output(command, env=environment, text=True, cwd=Path(__file__).parents[1]).strip()


@pytest.fixture
def hub(mixed_file, tmp_path):
    with Hub(split(mixed_file, tmp_path / "parts"), tmp_path / "home") as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_all_parts_come_once_and_then_the_hub_is_left_alone(hub):
    path = hub.locate(hub.parts[1].name)
    assert Pack(Path(path)).fingerprint == Pack(hub.parts[0]).fingerprint
    assert hub.sent == hub.total
    hub.requests = 0
    assert hub.locate(hub.parts[2].name) == path
    assert hub.requests == 0


def test_the_next_run_goes_on_where_a_download_broke_off(hub):
    hub.allowance = hub.parts[0].stat().st_size + 5 * CHUNK
    assert f"Cannot download hf://owner/repo/Q8_0/{hub.parts[1].name}" in hub.locate(hub.parts[0].name)
    hub.allowance = sys.maxsize
    path = Path(hub.locate(hub.parts[0].name))
    assert hub.sent == hub.total
    assert all(path.with_name(part.name).read_bytes() == part.read_bytes() for part in hub.parts)


def test_a_damaged_download_is_discarded(hub):
    (blobs := hub.home / "hub/models--owner--repo/blobs").mkdir(parents=True)
    (blobs / f"{hashlib.sha256(hub.parts[0].read_bytes()).hexdigest()}.incomplete").write_bytes(bytes(100))
    assert "checksum" in hub.locate(hub.parts[0].name)
    assert Path(hub.locate(hub.parts[0].name)).read_bytes() == hub.parts[0].read_bytes()


def test_an_absent_file_is_named(hub):
    message = hub.locate("absent.gguf")
    assert "Q8_0/absent.gguf" in message and message.endswith("Check the name.")


@pytest.mark.parametrize("source", ["hf://owner/repo", "hf://owner/repo/README.md", "hf://owner/model.gguf"])
def test_an_address_must_name_a_gguf_file(source):
    with pytest.raises(StrataError, match="names no GGUF file"):
        locate(source)
