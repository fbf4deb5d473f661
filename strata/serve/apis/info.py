"""The routes that describe the model. Their answers are made once, so they wait for nothing."""

import re
import time
from importlib import metadata

from fastapi import APIRouter

from strata.chat.dialect import Dialect
from strata.engine.engine import Engine
from strata.errors import printable
from strata.serve.apis.adapter import Json


def model_name(engine: Engine) -> str:
    """It is the file's name, less a split model's part number. The folder stays private."""
    return printable(re.sub(r"-\d{5}-of-\d{5}$", "", engine.facts.pack.path.stem))


def routes(engine: Engine) -> APIRouter:
    router, model, props, tokenizer_info = APIRouter(), _model(engine), _props(engine), _tokenizer_info(engine)

    @router.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [model], "has_more": False, "first_id": model["id"], "last_id": model["id"]}

    @router.get("/v1/models/{name:path}")
    async def describe_model() -> Json:
        return model  # It answers to any name.

    @router.get("/props")
    async def list_properties() -> Json:
        return props

    @router.get("/tokenizer_info")
    async def describe_tokenizer() -> Json:
        return tokenizer_info

    return router


def _model(engine: Engine) -> Json:
    """OpenAI's and Anthropic's clients call the same route, so it has the fields of both."""
    name, context, now = model_name(engine), engine.plan.max_context, int(time.time())
    return {
        "id": name,
        "object": "model",
        "created": now,
        "owned_by": "strata",
        "max_model_len": context,  # This is vLLM's field, which several clients read.
        "type": "model",
        "display_name": name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now)),
        "lifecycle": "active",
        "max_input_tokens": context,
    }


def _props(engine: Engine) -> Json:
    """These are the fields of llama-server's /props that clients read."""
    tokenizer = _tokenizer_info(engine)
    dialect = Dialect(engine.facts.pack.tokenizer) if tokenizer["chat_template"] else None
    calls = dialect.calls if dialect else None
    return {
        "default_generation_settings": {"n_ctx": engine.plan.max_context},
        "total_slots": engine.plan.parallel,
        "model_alias": model_name(engine),
        "chat_template_caps": {
            "supports_system_role": bool(dialect),
            **dict.fromkeys(("supports_tools", "supports_tool_calls"), bool(calls)),
            "supports_parallel_tool_calls": bool(calls and not calls.is_alone),
        },
        "modalities": {"vision": False, "audio": False},
        "build_info": f"strata-{metadata.version('strata')}",
        **{key: tokenizer[key] or "" for key in ("chat_template", "bos_token", "eos_token")},
    }


def _tokenizer_info(engine: Engine) -> Json:
    pack = engine.facts.pack

    def spelled(name: str) -> str | None:
        id = pack.metadata.get(f"tokenizer.ggml.{name}_token_id")
        return pack.tokenizer.spelling_of(id).decode(errors="replace") if isinstance(id, int) and id >= 0 else None

    template = pack.metadata.get("tokenizer.chat_template")
    return {
        "bos_token": spelled("bos"),
        "eos_token": spelled("eos"),
        "pad_token": spelled("padding"),
        "chat_template": template if isinstance(template, str) else None,
    }
