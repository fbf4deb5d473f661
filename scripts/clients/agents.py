"""Each coding agent reads a file with its own tool, in each family's format, and must reuse its first prompt.

The server, the chat layer and the conversation store are the real ones. Only the model's words are scripted.
"""

import json
import re
import secrets
import sys
from collections.abc import Callable
from itertools import count
from pathlib import Path
from subprocess import CompletedProcess
from typing import NamedTuple
from unittest import mock

from scripts.clients.isolated import Home, empty_home
from strata.engine.job import Client, Job
from strata.engine.request import Event, Progress, Request
from strata.engine.scheduler import Scheduler
from tests.chat.scripted import ScriptedEngine, call_text, tokenizer_metadata
from tests.odd_models import odd_model
from tests.serve.live import serving

LEAST_REUSE = 0.95
_CONTEXT = 1 << 17  # Nearly every byte is a token.
_TASK, _KEY = "What does note.txt say?", secrets.token_hex(8)
_THOUGHTS = {"granite": "", "hermes": "<think>\n{}\n</think>\n\n", "xml": "{}\n</think>\n\n"}


class Agent(NamedTuple):
    command: str
    run: Callable[[Home, str], CompletedProcess[str]]
    tool: str
    arguments: Callable[[Path], dict[str, str]]


def _claude(home: Home, url: str) -> CompletedProcess[str]:
    server = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": _KEY, "ANTHROPIC_MODEL": "strata"}
    return home.run("claude", "-p", _TASK, CLAUDE_CODE_MAX_CONTEXT_TOKENS=str(_CONTEXT), **server)


def _codex(home: Home, url: str) -> CompletedProcess[str]:
    (home.folder / ".codex").mkdir()
    (home.folder / ".codex/config.toml").write_text(f"""
        model = "strata"
        model_provider = "strata"
        model_context_window = {_CONTEXT}
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false

        [model_providers.strata]
        name = "strata"
        base_url = "{url}/v1"
        wire_api = "responses"
        env_key = "STRATA_API_KEY"
    """)
    return home.run("codex", "exec", "--skip-git-repo-check", _TASK, STRATA_API_KEY=_KEY)


def _opencode(home: Home, url: str) -> CompletedProcess[str]:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "{env:STRATA_API_KEY}"},
        "models": {"strata": {"limit": {"context": _CONTEXT, "output": _CONTEXT // 4}}},
    }
    settings = {"model": "strata/strata", "provider": {"strata": provider}, "autoupdate": False, "share": "disabled"}
    (home.project / "opencode.json").write_text(json.dumps(settings))
    return home.run("opencode", "run", _TASK, STRATA_API_KEY=_KEY)


AGENTS = [
    Agent("claude", _claude, "Read", lambda note: {"file_path": str(note)}),
    Agent("codex", _codex, "exec_command", lambda note: {"cmd": f"cat {note.name}"}),
    Agent("opencode", _opencode, "read", lambda note: {"filePath": str(note)}),
]


def _engine(family: str, script: Callable[[str], str], folder: Path) -> ScriptedEngine:
    """The xml format gets a model with recurrent layers, as Qwen3.5 has, so its reuse needs checkpoints."""
    if family != "xml":
        return ScriptedEngine(script, family, max_context=_CONTEXT)
    geometry = {"embedding_length": 32, "feed_forward_length": 32, "expert_feed_forward_length": 32, "expert_count": 4}
    geometry |= {"expert_used_count": 2, "attention.head_count": 1, "attention.head_count_kv": 1}
    geometry |= {"attention.key_length": 32, "rope.dimension_count": 8}
    own, key = tokenizer_metadata(family), "tokenizer.ggml.tokens"
    models = (odd_model(seed, "qwen35moe", {"": "F32"}, **geometry) for seed in count())
    model = next(each for each in models if len(each.metadata[key]) >= len(own[key]))
    spare = range(len(own[key]), len(model.metadata[key]))
    own[key] += [f"w{id}" for id in spare]
    own["tokenizer.ggml.token_type"] += [1] * len(spare)
    model.metadata |= own
    with mock.patch("tests.chat.scripted.model_file", lambda _: model.write(folder / "recurrent.gguf")):
        return ScriptedEngine(script, family, max_context=_CONTEXT)


def _noting_reuse(scheduler: Scheduler) -> dict[tuple[int, ...], int]:
    """Returns a dict that gains each prompt's reused tokens."""
    reused, add = {}, scheduler.add

    def noting(request: Request, client: Client) -> Job:
        def emit(event: Event | BaseException) -> None:
            if isinstance(event, Progress):
                reused.setdefault(tuple(request.prompt), event.reused)
            client.emit(event)

        return add(request, client._replace(emit=emit))

    scheduler.add = noting
    return reused


def round_trip(agent: Agent, family: str, home: Home) -> bool:
    """The script can say the note's word only if the agent's tool has brought it into the prompt."""
    (note := home.project / "note.txt").write_text(word := f"word-{secrets.token_hex(8)}")
    call, calls = call_text(family, (agent.tool, agent.arguments(note))), []

    def script(prompt: str) -> str:
        if found := re.search(r"word-[0-9a-f]{16}", prompt):
            return _THOUGHTS[family].format("I have read it.") + f"It says {found[0]}."
        if f'"name": "{agent.tool}"' in prompt and not calls:
            calls.append(call)
            return _THOUGHTS[family].format("I must read it.") + call
        return _THOUGHTS[family].format("Nothing to do.") + "A note"

    with serving(engine=_engine(family, script, home.folder), key=_KEY) as live:
        reused, result = live.engine.call(_noting_reuse), agent.run(home, live.url)
    second = next((prompt for prompt in reused if word in live.engine.spelled(prompt)), None)
    share = reused[second] / len(second) if second else 0
    finished, version = result.returncode == 0 and word in result.stdout, home.run(agent.command, "--version").stdout
    row = (
        agent.command,
        re.findall(r"[\d.]+", version)[0],
        family,
        len(reused),
        f"{len(second or ()):,}",
        f"{share:.1%}",
    )
    print(f"| {' | '.join(map(str, row))} | {'yes' if finished else 'no'} |", flush=True)
    if not finished:
        print(result.stdout[-2000:], result.stderr[-2000:], sep="\n", file=sys.stderr)
    return finished and share >= LEAST_REUSE


def main() -> None:
    print(f"| agent | version | format | requests | second prompt | reused | finished |\n|{'---|' * 7}")
    results = []
    for agent in AGENTS:
        for family in _THOUGHTS:
            with empty_home() as home:
                results.append(round_trip(agent, family, home))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
