"""The tiny model in transformers."""

import numpy as np
import torch

from benchmarks import random_model


def transformers_model(shape, weights):
    """From weights in GGUF's names and row order."""
    from transformers import GraniteMoeConfig, GraniteMoeForCausalLM

    config = GraniteMoeConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        num_local_experts=shape.experts,
        num_experts_per_tok=shape.used,
        tie_word_embeddings=shape.tied,
        rms_norm_eps=random_model.EPS,
        rope_parameters={"rope_type": "default", "rope_theta": random_model.ROPE_BASE},
        attention_multiplier=random_model.metadata_of(shape)["granitemoe.attention.scale"],
        embedding_multiplier=random_model.EMBEDDING_SCALE,
        residual_multiplier=random_model.RESIDUAL_SCALE,
        logits_scaling=random_model.LOGIT_SCALE,
        bos_token_id=None,
        eos_token_id=None,
    )

    def halves(rows):
        """Neighbours 2i and 2i + 1 of a head become its rows i and i + size / 2."""
        by_head = rows.reshape(-1, shape.head_size, shape.width)
        return np.concatenate([by_head[:, 0::2], by_head[:, 1::2]], axis=1).reshape(rows.shape)

    state = {
        "model.embed_tokens.weight": weights["token_embd.weight"],
        "model.norm.weight": weights["output_norm.weight"],
        "lm_head.weight": weights["token_embd.weight" if shape.tied else "output.weight"],
    }
    for layer in range(shape.layers):
        w = {name.split(".")[2]: values for name, values in weights.items() if name.startswith(f"blk.{layer}.")}
        block = {
            "input_layernorm.weight": w["attn_norm"],
            "self_attn.q_proj.weight": halves(w["attn_q"]),
            "self_attn.k_proj.weight": halves(w["attn_k"]),
            "self_attn.v_proj.weight": w["attn_v"],
            "self_attn.o_proj.weight": w["attn_output"],
            "post_attention_layernorm.weight": w["ffn_norm"],
            "block_sparse_moe.router.weight": w["ffn_gate_inp"],
            "block_sparse_moe.experts.gate_up_proj": np.concatenate([w["ffn_gate_exps"], w["ffn_up_exps"]], axis=1),
            "block_sparse_moe.experts.down_proj": w["ffn_down_exps"],
        }
        state |= {f"model.layers.{layer}.{name}": values for name, values in block.items()}
    model = GraniteMoeForCausalLM(config).eval()
    model.load_state_dict({name: torch.from_numpy(values) for name, values in state.items()})
    return model


def transformers_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()
