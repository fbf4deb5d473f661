"""This is the `strata-serve` command."""

import argparse
import logging
import os
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from strata.errors import StrataError
from strata.platform.console import is_terminal
from strata.platform.terminal import config_parser, for_good, importing, read_arguments, run_command

if TYPE_CHECKING:
    from strata.config.compose import SweepRequest
    from strata.serve.recording import Recorder

_log = logging.getLogger("strata.cli.serve")  # Under `python -m`, __name__ would be outside strata's log.
_EXAMPLES = """\
examples:
  strata-serve model.gguf port=8080                                  a chat page, and OpenAI's and Anthropic's APIs
  STRATA_API_KEY=... strata-serve model.gguf port=8080 host=0.0.0.0  for other machines too
  strata-serve model.gguf port=8080 record=day.jsonl                 keep the requests, for workload.path=day.jsonl
  echo 'GEN 16 temperature=0.7 seed=1 504,1575,432' | strata-serve   the line protocol

lines:
  GEN <max_new> [key=value ...] <id,id,...>   answered by RESUME, PP, REUSED, a T per token, and DONE; or by ERR
  STOP                                        cancels the running request
  QUIT                                        exits once the requests before it are done

The other config keys are those of strata-run.
"""


def main() -> None:
    parser = config_parser(
        "strata-serve",
        "Loads a model, and answers over HTTP. With no port, it speaks a line protocol on standard input and output.",
        _EXAMPLES,
    )
    arguments = read_arguments(parser)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's BLAS threads would spin beside the pool's.
    run_command(lambda: _serve(arguments))


def _serve(arguments: argparse.Namespace) -> int:
    # Each function imports what it needs, so that --help answers at once.
    from strata.config.compose import compose_request
    from strata.config.serving import with_everyday_defaults

    request = compose_request(arguments.overrides, False, arguments.config_dir)
    if arguments.cfg:
        print((request if request.port is None else with_everyday_defaults(request)).as_yaml(), end="")
    elif request.port is None:
        _serve_lines(request)
    else:
        _serve_http(request, request.port)
    return 0


def _serve_http(request: "SweepRequest", port: int) -> None:
    with importing():
        from strata.chat.responder import Responder
        from strata.config.serving import everyday
        from strata.engine.opening import open_engine
        from strata.serve.server import HttpServer

    config, defaults = everyday(request)
    key = os.environ.pop("STRATA_API_KEY", "").strip()  # No child process needs it.
    # The port comes first, so that a busy one is refused before the load.
    with (
        HttpServer(request.host, port, key) as server,
        _recorder(request) as recorder,
        for_good(open_engine(config)) as engine,
    ):
        server.serve(Responder(engine, defaults), recorder)
        with suppress(KeyboardInterrupt):  # This is how a server is meant to end, and SIGTERM raises it too.
            _log.info(f"Serving at {server.url} with a context of {engine.plan.max_context:,} tokens. Ctrl-C stops it.")
            server.wait()
        server.close()  # Clients learn why their requests end, before the engine does.
    _log.info("Stopped.")


def _serve_lines(request: "SweepRequest") -> None:
    from strata.config.serving import serving_keys
    from strata.engine.opening import open_engine
    from strata.engine.sampling import Sampler
    from strata.planner.config import read_config
    from strata.serve.lines import LineServer

    if is_terminal(0):
        _log.info("This is the line protocol, which is for programs. For the chat page and the APIs, add port=8080.")
    # The protocol gets descriptors of its own, so that whatever else prints lands in the log.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", 0)
    os.dup2(2, 1)
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)  # On Windows, a library that loads would wait for a read of standard input to end.
    keys = serving_keys(request)
    defaults, workload = Sampler(**keys["sampling"]), keys["workload"]
    config = read_config(keys, workload["prompt_cache"])
    config = replace(config, parallel=config.parallel or 1)  # A script takes DONE's times for one request's alone.
    try:
        with _recorder(request) as recorder, for_good(open_engine(config)) as engine:
            LineServer(engine, defaults, workload["ignore_eos"], replies, recorder).serve(requests)
    except BrokenPipeError as error:
        raise StrataError("The client has closed standard output.") from error


def _recorder(request: "SweepRequest") -> AbstractContextManager["Recorder | None"]:
    if not request.record:
        return nullcontext()
    from strata.serve.recording import Recorder

    recorder = Recorder(request.record)
    _log.info(f"Recording every request to {request.record}, which only you can read.")
    return recorder


if __name__ == "__main__":
    main()
