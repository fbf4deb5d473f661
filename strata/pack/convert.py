"""Converts a Granite MoE checkpoint to a standard Q8_0 GGUF, one tensor at a time."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from strata.errors import StrataError
from strata.pack.checkpoint import read_checkpoint
from strata.pack.progress import with_progress
from strata.pack.tensor import Tensor
from strata.pack.tokenizer import CONTROL, UNUSED, USER_DEFINED

Floats = NDArray[np.float32]
Json = dict[str, Any]
Type = gguf.GGMLQuantizationType


@dataclass(frozen=True)
class _Output:
    name: str
    source: Tensor
    shape: tuple[int, ...]
    transform: Callable[[Floats], Floats]

    @property
    def type(self) -> Type:
        if len(self.shape) == 1 or "ffn_gate_inp" in self.name:
            return Type.F32
        return Type.F16 if self.shape[-1] % 32 else Type.Q8_0

    def data(self) -> NDArray[Any]:
        return gguf.quantize(np.ascontiguousarray(self.transform(self.source.floats())), self.type)


def read_config(folder: Path) -> Json:
    config = _read_json(folder / "config.json")
    if config.get("model_type") != "granitemoe":
        raise StrataError(
            f"{folder} has the architecture {config.get('model_type')!r}; strata converts only granitemoe checkpoints. "
            "Use a GGUF file of the model, as published or from llama.cpp's convert_hf_to_gguf.py."
        )
    return config


def convert(folder: Path, target: Path) -> None:
    config = read_config(folder)
    writer = gguf.GGUFWriter(target, "granitemoe")
    try:
        _add_geometry(writer, config)
        _add_tokenizer(writer, folder, config)
        outputs = list(_outputs(read_checkpoint(folder), config))
    except (KeyError, TypeError, ValueError) as error:
        raise StrataError(
            f"Cannot convert the checkpoint in {folder}: it is incomplete or damaged ({error!r})."
        ) from error

    for output in outputs:
        byte_shape = gguf.quant_shape_to_byte_shape(output.shape, output.type)
        writer.add_tensor_info(output.name, byte_shape, np.dtype(np.uint8), int(np.prod(byte_shape)), output.type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for output in with_progress(outputs, "Converting to Q8_0"):
            writer.write_tensor_data(output.data())
    finally:
        writer.close()


def _outputs(weights: dict[str, Tensor], config: Json) -> Iterator[_Output]:
    def copy(name: str, source: str, transform: Callable[[Floats], Floats] = np.asarray) -> _Output:
        tensor = weights.pop(f"{source}.weight")
        return _Output(f"{name}.weight", tensor, tensor.shape, transform)

    def pair_neighbours(heads: int) -> Callable[[Floats], Floats]:
        """GGUF rotates rows 2i and 2i + 1 of a head where transformers rotates i and i + size / 2."""
        return lambda w: w.reshape(heads, 2, -1, w.shape[-1]).swapaxes(1, 2).reshape(w.shape)

    inner = config["intermediate_size"]
    yield copy("token_embd", "model.embed_tokens")
    for layer in range(config["num_hidden_layers"]):
        to, source = f"blk.{layer}", f"model.layers.{layer}"
        yield copy(f"{to}.attn_norm", f"{source}.input_layernorm")
        yield copy(f"{to}.attn_q", f"{source}.self_attn.q_proj", pair_neighbours(config["num_attention_heads"]))
        yield copy(f"{to}.attn_k", f"{source}.self_attn.k_proj", pair_neighbours(config["num_key_value_heads"]))
        yield copy(f"{to}.attn_v", f"{source}.self_attn.v_proj")
        yield copy(f"{to}.attn_output", f"{source}.self_attn.o_proj")
        yield copy(f"{to}.ffn_norm", f"{source}.post_attention_layernorm")
        yield copy(f"{to}.ffn_gate_inp", f"{source}.block_sparse_moe.router.layer")
        gate_up = weights.pop(f"{source}.block_sparse_moe.input_linear.weight")
        half = (gate_up.shape[0], inner, gate_up.shape[2])
        yield _Output(f"{to}.ffn_gate_exps.weight", gate_up, half, lambda w: w[:, :inner])
        yield _Output(f"{to}.ffn_up_exps.weight", gate_up, half, lambda w: w[:, inner:])
        yield copy(f"{to}.ffn_down_exps", f"{source}.block_sparse_moe.output_linear")
    yield copy("output_norm", "model.norm")
    if "lm_head.weight" in weights:
        yield copy("output", "lm_head")
    if weights:
        raise StrataError(f"This variant of granitemoe is unsupported: it has the tensor {min(weights)}.")


def _add_geometry(writer: gguf.GGUFWriter, config: Json) -> None:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if (scaling := rope.get("rope_type", rope.get("type", "default"))) != "default":
        raise StrataError(f"The checkpoint uses {scaling} RoPE scaling, which is unsupported.")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(rope.get("rope_theta") or config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: Json) -> None:
    document = _read_json(folder / "tokenizer.json")
    entries = {id: (token, 1) for token, id in document["model"]["vocab"].items()}
    for added in document["added_tokens"]:
        entries[added["id"]] = (added["content"], CONTROL if added["special"] else USER_DEFINED)
    vocabulary = [entries.get(id, (f"[PAD{id}]", UNUSED)) for id in range(config["vocab_size"])]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer_name(document, folder))
    writer.add_token_list([token for token, _ in vocabulary])
    writer.add_token_types([kind for _, kind in vocabulary])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)  # with the chat template


def _pre_tokenizer_name(document: Json, folder: Path) -> str:
    rule = document["pre_tokenizer"]
    steps = [step["type"] for step in rule.get("pretokenizers", [rule])]
    if steps == ["ByteLevel"]:
        return "refact"
    if steps == ["Digits", "ByteLevel"]:
        return "starcoder"
    raise StrataError(f"{folder} has the unknown pre-tokenizer {' + '.join(steps)}.")


def _read_json(path: Path) -> Json:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise StrataError(f"Cannot read the checkpoint's {path.name}: {error}") from error
