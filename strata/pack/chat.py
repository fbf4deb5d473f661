"""Chat templates, with the settings and helpers that transformers gives them. They run in Jinja's sandbox."""

import json
from datetime import datetime
from typing import Any, NoReturn

from strata.errors import StrataError

Message = dict[str, Any]


def render_chat(template: str, messages: list[Message], special_tokens: dict[str, str]) -> str:
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """Marks the assistant's text for training. Here it only passes that text on."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, Generation]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(raise_exception=_raise, strftime_now=lambda format: datetime.now().strftime(format))
    try:
        return environment.from_string(template).render(
            messages=messages, tools=None, documents=None, add_generation_prompt=True, **special_tokens
        )
    except Exception as error:  # a template is a program, and can fail in any way
        raise StrataError(f"The model's chat template failed on this request: {error}") from error


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
