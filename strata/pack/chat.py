"""Chat templates, with the settings and helpers that transformers gives them. They run in Jinja's sandbox."""

import json
from datetime import datetime
from typing import Any, NoReturn

from strata.errors import StrataError

Message = dict[str, Any]


def render_chat(template: str, messages: list[Message], special_tokens: dict[str, str]) -> str:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(raise_exception=_raise, strftime_now=lambda format: datetime.now().strftime(format))
    try:
        return environment.from_string(template).render(messages=messages, add_generation_prompt=True, **special_tokens)
    except Exception as error:  # a template is a program, and can fail in any way
        raise StrataError(f"The model's chat template failed on this request: {error}") from error


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
