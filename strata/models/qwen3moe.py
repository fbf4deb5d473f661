"""Qwen3 MoE: attention with per-head norms, and experts, in a plain stack."""

from strata.models.layers.attention import Attention
from strata.models.layers.moe import Moe
from strata.models.layers.stack import Normed, read_stack
from strata.models.model import Model
from strata.models.source import Source
from strata.pack.pack import Pack


def read(pack: Pack) -> Model:
    return read_stack(Source(pack), _layer, pack.count("expert_feed_forward_length"))


def _layer(source: Source) -> list[Normed]:
    return [
        Normed.read(source, "attn_norm", Attention.read(source, head_norms=True)),
        Normed.read(source, "ffn_norm", Moe.read(source)),
    ]
