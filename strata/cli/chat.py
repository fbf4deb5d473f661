"""This is the `strata-chat` command."""

import argparse
import logging
import os
import sys
from dataclasses import replace

from strata.errors import StrataError, whole_number
from strata.platform.console import END_OF_INPUT, is_terminal
from strata.platform.terminal import (
    as_unicode,
    config_parser,
    for_good,
    importing,
    output_is_lost,
    read_arguments,
    run_command,
)

_log = logging.getLogger("strata.cli.chat")  # Under `python -m`, __name__ is no part of strata's log.
_MOST_PIPED, _IDLE_S = 64 << 20, 2
_EXAMPLES = """\
examples:
  strata-chat                                      chat with the default model; /help lists the commands
  strata-chat unsloth/Qwen3.6-35B-A3B-GGUF:Q4_K_M  a GGUF file from Hugging Face, by its quantisation
  strata-chat model.gguf -p "Name three rivers."   one answer on standard output
  git diff | strata-chat model.gguf -p "Review:"   piped text follows the prompt
  strata-chat --config runs/<sweep>/experiment/tuned.yaml

The config keys are those of strata-run. Unless they are given, kv.max_context is planned, and
sampling.temperature, sampling.top_p and sampling.top_k are those that the model recommends.
"""


def main() -> None:
    parser = config_parser("strata-chat", "Loads a model, and chats with it in the terminal.", _EXAMPLES)
    parser.add_argument("-p", "--prompt", metavar="TEXT", help="print the answer to this, and leave")
    parser.add_argument("-s", "--system", metavar="TEXT", default="", help="the system prompt")
    parser.add_argument("-n", "--max-tokens", metavar="N", help="cut each answer after so many tokens")
    levels = ["auto", "off", "on", "low", "medium", "high"]
    parser.add_argument("--think", choices=levels, default="auto", help="how much a model that can reason does")
    arguments = read_arguments(parser)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's BLAS threads would spin beside the pool's.
    run_command(lambda: _chat(arguments))


def _chat(arguments: argparse.Namespace) -> int:
    with importing():  # These are imported here so that --help answers at once.
        from strata.chat.request import Message
        from strata.chat.responder import Responder
        from strata.cli.chat_display import cut_note, show_plain, speed_line
        from strata.cli.chat_session import Session, chat_request
        from strata.config.compose import compose_request
        from strata.config.serving import everyday, with_everyday_defaults
        from strata.engine.opening import open_engine

    request = compose_request(arguments.overrides, False, arguments.config_dir)
    if arguments.cfg:
        print(with_everyday_defaults(request).as_yaml(), end="")
        return 0
    config, defaults = everyday(request, "strata-chat")
    if arguments.max_tokens is not None:
        defaults = replace(defaults, max_tokens=whole_number("--max-tokens", arguments.max_tokens))
    is_interactive = arguments.prompt is None and is_terminal(0) and is_terminal(1)
    prompt, system = None if is_interactive else _whole_prompt(arguments.prompt), as_unicode(arguments.system)

    logging.getLogger("strata.chat").setLevel(logging.WARNING)  # A server's notes on its cache would break the lines.
    with for_good(open_engine(config, chats=True)) as engine:
        responder, context = Responder(engine, defaults), engine.plan.max_context
        if prompt is None:
            Session(responder, system, arguments.think).run()
            return 0
        finish = show_plain(responder.start(chat_request(system, arguments.think, [Message("user", prompt)])))
    if not output_is_lost():
        if cut := cut_note(finish, context):
            _log.warning(cut)
        _log.info(speed_line(finish.usage, context))
    return 0


def _whole_prompt(given: str | None) -> str:
    """It is read before the model loads, so that a mistake costs no wait."""
    piped = _read_input() if _has_input(given) else ""
    if not (prompt := "\n\n".join(text for text in (as_unicode(given or ""), piped) if text.strip())):
        raise StrataError("The prompt is empty. Give it with -p or through a pipe, or chat on a terminal.")
    return prompt


def _has_input(given: str | None) -> bool:
    from strata.platform.keyboard import input_arrives, input_is_a_commands_output

    if is_terminal(0):
        if given is None:
            _log.info(
                f"Standard output is no terminal, so there is one answer. Type the prompt, and then {END_OF_INPUT}."
            )
        return given is None
    if input_arrives(_IDLE_S):
        return True
    if not given or input_is_a_commands_output():
        _log.info("Waiting for the text on standard input.")
        return True
    if not (is_late := input_arrives(0)):  # The command may have ended just now.
        _log.warning(f"Standard input was silent for {_IDLE_S} s, so it is not read. `< {os.devnull}` skips this wait.")
    return is_late


def _read_input() -> str:
    data = sys.stdin.buffer.read(_MOST_PIPED + 1) if sys.stdin else b""
    if len(data) > _MOST_PIPED:
        raise StrataError(f"Standard input has over {_MOST_PIPED >> 20} MiB, which fits no context. Send less.")
    if b"\0" in data:
        raise StrataError("Standard input is not UTF-8 text, since it has zero bytes. Convert it.")
    return data.decode("utf-8-sig", errors="replace").removesuffix("\n").removesuffix("\r")


if __name__ == "__main__":
    main()
