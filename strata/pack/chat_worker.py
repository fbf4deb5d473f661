"""Renders chat templates in Jinja's sandbox, with the settings and helpers that transformers gives them.

The sandbox bounds neither time nor memory, so this runs as a process of its own: a line of JSON in, a line out.
"""

import functools
import json
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _Generation(Extension):
    """Marks the assistant's text for training. Here it only passes that text on."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


@functools.cache
def _compiled(template: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(raise_exception=_raise, strftime_now=lambda format: datetime.now().strftime(format))
    return environment.from_string(template)


def _render(template: str, variables: dict[str, Any], characters: int, seconds: float, memory: int) -> dict[str, str]:
    signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, even inside one long C call
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    if ceiling == resource.RLIM_INFINITY or memory < ceiling:
        resource.setrlimit(resource.RLIMIT_AS, (memory, ceiling))
    try:
        text = _compiled(template).render(variables)
    except MemoryError:
        return {"error": f"it takes over {memory >> 20:,} MiB of memory"}
    except Exception as error:  # a template is a program, and can fail in any way
        return {"error": str(error)[:300]}
    return {"text": text} if len(text) <= characters else {"error": f"it writes over {characters:,} characters"}


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        print(json.dumps(_render(**json.loads(line))), flush=True)
