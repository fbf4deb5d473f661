"""Holds a conversation on a terminal, and carries out its slash commands."""

import re
import signal
from typing import get_args

from strata.chat.request import ChatRequest, Effort, Message, PromptTooLongError
from strata.chat.responder import Responder
from strata.cli.chat_display import cut_note, show_rendered, speed_line
from strata.cli.chat_screen import Screen
from strata.errors import StrataError, one_of
from strata.platform.keyboard import without_echo

_COMMAND = re.compile(r"(/[a-z?]+)(?:\s+(.*))?", re.S)
_EFFORTS: dict[str, Effort | None] = {"auto": None, "off": "none", "on": "high"}
_EFFORTS |= {effort: effort for effort in get_args(Effort) if effort != "none"}
_HELP = """\
/new            start a new conversation
/system [TEXT]  show or set the system prompt; /system off removes it
/think [LEVEL]  show or set the reasoning: auto, off, on, low, medium or high
/retry          send the last message again, in place of its answer
/help           show this
/exit           leave, as Ctrl-D does
Ctrl-C          stop the answer, or clear the line
Alt-Enter       start a new line
Up, Ctrl-R      find an earlier message
A message that looks like a command needs a space before it."""


def chat_request(system: str, think: str, turns: list[Message]) -> ChatRequest:
    return ChatRequest([Message("system", system)] * bool(system) + turns, effort=_EFFORTS[think])


class Session:
    def __init__(self, responder: Responder, system: str, think: str) -> None:
        self._responder, self._system, self._think = responder, system, think
        self._screen, self._turns = Screen(), list[Message]()  # Each of the user's turns there has its answer.
        self._unanswered: str | None = None
        self._is_stopped = False

    def run(self) -> None:
        """Ctrl-C never ends it, even between two answers. SIGTERM and a hang-up do."""
        from strata.cli.chat_editor import open_editor  # It is slow to import, and one answer has no use for it.

        read = open_editor(re.findall(r"^/\w+", _HELP, re.M))
        signal.signal(signal.SIGINT, self._stop)
        while True:
            try:
                if (line := read()).strip():
                    self._take(line)
            except EOFError:
                return
            except StrataError as error:
                self._screen.note(f"{error}\n", "red")

    def _take(self, line: str) -> None:
        if not (command := _COMMAND.fullmatch(line.rstrip())):
            return self._ask(self._turns, line)
        match command[1], command[2]:
            case "/retry", None if self._unanswered:
                return self._ask(self._turns, self._unanswered)
            case "/retry", None if self._turns:
                return self._ask(self._turns[:-2], self._turns[-2].content)
            case "/retry", None:
                note = "There is no message to send again."
            case "/new", None:
                self._turns, note = [], "This is a new conversation."
            case "/system", text:
                self._system = "" if text == "off" else text or self._system
                note = f"The system prompt is: {self._system}" if self._system else "There is no system prompt."
            case "/think", level:
                self._think = one_of("/think", level or self._think, tuple(_EFFORTS))
                note = f"Reasoning is {self._think}, where the model has it."
            case "/help" | "/?", _:
                note = _HELP
            case "/exit" | "/quit", None:
                raise EOFError
            case name, _:
                fault = "takes no text" if f"{name} " in _HELP else "is no command"
                raise StrataError(f"{name} {fault}. See /help, or put a space before it to send it as a message.")
        self._screen.note(f"{note}\n")

    def _ask(self, before: list[Message], text: str) -> None:
        """The conversation changes only once there is an answer, or the start of one."""
        turns, context = [*before, Message("user", text)], self._responder.engine.plan.max_context
        self._unanswered, self._is_stopped = text if before is self._turns else None, False
        with without_echo():
            try:
                reply = self._responder.start(chat_request(self._system, self._think, turns))
            except PromptTooLongError as error:
                remedy = "/new and then /retry sends it in a new one" if before else "Up brings it back to shorten it"
                raise StrataError(
                    f"The context is full: this takes {error.tokens:,} of its {context:,} tokens. The message was not "
                    f"sent, and the conversation is kept. {remedy}. kv.max_context sets a larger context."
                ) from error
            answer = show_rendered(reply, self._screen, lambda: self._is_stopped)
        if answer.message.content or answer.finish.reason != "cancel":
            self._turns, self._unanswered = [*turns, answer.message], None
        if answer.finish.reason == "cancel":
            self._screen.note("Stopped. /retry asks again.")
        if cut := cut_note(answer.finish, context):
            self._screen.note(cut, "yellow")
        self._screen.note(f"{speed_line(answer.finish.usage, context)}\n" * bool(answer.finish.usage.completion_tokens))

    def _stop(self, *_: object) -> None:
        self._is_stopped = True
