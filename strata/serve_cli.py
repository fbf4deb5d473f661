"""The `strata-serve` command."""

import argparse
import os
import sys
from pathlib import Path

from strata.errors import StrataError
from strata.terminal import run_command

_EXAMPLES = """\
examples:
  strata-serve pack.path=model.gguf speculation=mtp workload.prompt_cache=true
  echo 'GEN 16 temperature=0.7 seed=1 504,1575,432' | strata-serve

lines:
  GEN <max_new> [key=value ...] <id,id,...>   answered by RESUME, PP, REUSED, a T per token, and DONE; or by ERR
  STOP                                        cancels the running request
  QUIT                                        exits once the requests before it are done

The config keys are those of strata-run.
"""


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="strata-serve",
        description="Loads a model, and answers requests in a line protocol on standard input and output.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config instead of serving")
    parser.add_argument("-cd", "--config-dir", type=Path, help="a folder of further config groups")
    arguments = parser.parse_intermixed_args()

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's BLAS would start threads that spin beside the pool's
    run_command(lambda: _serve(arguments))


def _serve(arguments: argparse.Namespace) -> int:
    # Imported here so that --help answers at once.
    from strata.runner.config.compose import compose_request
    from strata.runner.serving import serve

    request = compose_request(arguments.overrides, False, arguments.config_dir)
    if arguments.cfg:
        print(request.as_yaml(), end="")
        return 0

    # The protocol gets descriptors of its own, so that whatever else prints lands in the log.
    requests, replies = os.fdopen(os.dup(sys.stdin.fileno()), "rb"), os.fdopen(os.dup(sys.stdout.fileno()), "wb", 0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        serve(request, requests, replies)
    except BrokenPipeError as error:
        raise StrataError("The client has closed standard output.") from error
    return 0


if __name__ == "__main__":
    main()
