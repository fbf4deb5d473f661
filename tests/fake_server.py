"""A small OpenAI-compatible server on loopback, which misbehaves as its flags say. It has no --help and no /health.

Its answer's words are the value of STRATA_RAM_ADAPT and its flags, so a test sees what reached it.
"""

import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def chunk(delta=None, finish=None, **others):
    return {"choices": [{"index": 0, "delta": delta or {}, "finish_reason": finish}], **others}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        names = ["one", "two"] if "--two-models" in self.server.flags else ["one"]
        self.reply(200 if self.path == "/v1/models" else 404, {"data": [{"id": name} for name in names]})

    def do_POST(self):
        body, flags = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.flags
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        print("authorization:", self.headers["Authorization"], file=sys.stderr, flush=True)
        if "--locked" in flags:
            return self.reply(401, {"error": f"{self.headers['Authorization']} is wrong"})
        if "--strict" in flags and "ignore_eos" in body:
            return self.reply(400, {"error": "unknown field"})
        if self.server.together and "seed" in body:
            self.server.together.wait(30)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        word = "".join([os.environ.get("STRATA_RAM_ADAPT", "x"), *flags])
        count = min(body["max_tokens"], 2) if "--strict" in flags else body["max_tokens"]
        self.event(chunk({"role": "assistant", "content": ""}))
        for index in range(count):
            self.event(chunk({"content": f"{word} "}))
            if index and "--die" in flags:
                os._exit(3)
            if index and "--hang" in flags:
                time.sleep(600)
        self.event(chunk(finish="length"))
        if "--no-usage" not in flags:
            self.event({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": count}})
        self.wfile.write(b"data: [DONE]\n\n")

    def event(self, value):
        self.wfile.write(f"data: {json.dumps(value)}\r\n\r\n".encode())

    def reply(self, status, value):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


def listening(port, *flags):
    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    server.together = None  # A barrier here holds each measured request until enough have come.
    server.flags, server.requests = flags, []
    return server


if __name__ == "__main__":
    # Each leaves a daemon, whose parent is gone and whose session is its own.
    daemon = subprocess.check_output("sleep 600 >/dev/null 2>&1 & echo $!", shell=True, start_new_session=True)
    with Path("pids").open("a") as pids:
        print(os.getpid(), int(daemon), file=pids)
    listening(int(sys.argv[1]), *sys.argv[2:]).serve_forever()
