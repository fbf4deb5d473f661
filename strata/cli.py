"""The `strata-run` command."""

import argparse
from pathlib import Path

from strata.terminal import run_command

_EXAMPLES = """\
examples:
  strata-run                                  generate with the default model
  strata-run pack.path=model.gguf memory.ram=24GiB
  strata-run -m STRATA_RAM_ADAPT=0,8 memory.vram=10% memory.ram=65%
  strata-run resume=runs/<sweep>              run what that sweep still lacks
  mlflow ui --backend-store-uri sqlite:///runs/mlflow.db

groups:
  pack=granite|flash_next|synthetic   tier=adaptive|static   workload=languages

common keys (--cfg job prints them all):
  pack.path                 a GGUF file, a folder, a Hugging Face id or hf://owner/repo/file.gguf
  pack.size, pack.mix       of the synthetic model: small or full; IQ2_XS or UD-IQ4_XS
  device, threads           auto, cuda, cpu or reference; auto or a count
  memory.vram, memory.ram   budgets for experts: auto, 0, 24GiB, 1690slots or 65%
  STRATA_RAM_ADAPT          the most experts to move from the file into RAM per window
  workload.path             your own requests, as JSON Lines
  workload.max_tokens, sampling.temperature, sampling.top_p, sampling.top_k, repeats
"""


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="strata-run",
        description="Runs a mixture-of-experts model across VRAM, RAM and its file, and records the run in MLflow.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="sweep over key=a,b; the first arm is the baseline"
    )
    parser.add_argument("-c", "--cfg", choices=["job"], help="print each arm's config instead of running")
    parser.add_argument("-cd", "--config-dir", type=Path, help="a folder of further config groups")
    arguments = parser.parse_intermixed_args()

    run_command(lambda: _run(arguments))


def _run(arguments: argparse.Namespace) -> int:
    # Imported here so that --help answers at once.
    from strata.runner.compose import compose_request

    request = compose_request(arguments.overrides, arguments.multirun, arguments.config_dir)
    if arguments.cfg:
        print(request.as_yaml(), end="")
        return 0

    from strata.runner.sweep import run_sweep

    return 0 if run_sweep(request).is_complete else 1


if __name__ == "__main__":
    main()
