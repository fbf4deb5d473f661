"""A tiny Granite checkpoint, written without torch so that its parts can be damaged."""

import json
import struct

import numpy as np

from benchmarks.random_model import CHAT_TEMPLATE, Shape, metadata_of


def checkpoint_parts():
    """The JSON files of a one-layer Granite checkpoint, with safetensors' header under that file's name."""
    width, inner, experts = 32, 32, 2
    tokens, layer = metadata_of(Shape())["tokenizer.ggml.tokens"], "model.layers.0"
    shapes = {
        "model.embed_tokens": [len(tokens), width],
        **{f"{layer}.self_attn.{name}_proj": [width, width] for name in "qkvo"},
        **{f"{layer}.{name}_layernorm": [width] for name in ("input", "post_attention")},
        f"{layer}.block_sparse_moe.router.layer": [experts, width],
        f"{layer}.block_sparse_moe.input_linear": [experts, 2 * inner, width],
        f"{layer}.block_sparse_moe.output_linear": [experts, width, inner],
        "model.norm": [width],
    }
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * int(np.prod(shape))
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    counts = {"hidden_size": width, "intermediate_size": inner, "num_local_experts": experts, "vocab_size": len(tokens)}
    counts |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 1}
    scales = ["rope_theta", "rms_norm_eps", "attention_multiplier", "embedding_multiplier", "residual_multiplier"]
    return {
        "model.safetensors": header,
        "config.json": {"model_type": "granitemoe", "max_position_embeddings": 4096, "eos_token_id": 0}
        | counts
        | dict.fromkeys([*scales, "logits_scaling"], 1.5),
        "tokenizer.json": {
            "model": {"vocab": {token: id for id, token in enumerate(tokens)}, "merges": [["t", "h"], ["th", "e"]]},
            "added_tokens": [{"id": 0, "content": tokens[0], "special": True}],
            "pre_tokenizer": {"type": "ByteLevel"},
        },
        "tokenizer_config.json": {"eos_token": tokens[0], "chat_template": CHAT_TEMPLATE},
    }


def write_checkpoint(folder, parts):
    end = max(entry["data_offsets"][1] for entry in checkpoint_parts()["model.safetensors"].values())
    weights = np.random.default_rng(0).standard_normal(end // 4, np.float32).tobytes()
    folder.mkdir(exist_ok=True)
    for name, document in parts.items():
        text = json.dumps(document).encode()
        (folder / name).write_bytes(text if name.endswith(".json") else struct.pack("<Q", len(text)) + text + weights)
    return folder
