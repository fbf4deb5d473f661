"""Qwen3.5 and 3.6 MoE: gated DeltaNet with gated attention in every fourth layer, and a shared expert."""

from strata.models.layers.attention import Attention
from strata.models.layers.deltanet import DeltaNet, is_recurrent
from strata.models.layers.moe import Moe
from strata.models.layers.stack import Normed, read_stack
from strata.models.model import Model
from strata.models.source import Source
from strata.pack.pack import Pack


def read(pack: Pack) -> Model:
    return read_stack(Source(pack), _layer, pack.count("expert_feed_forward_length"))


def _layer(source: Source) -> list[Normed]:
    mixer = (
        DeltaNet.read(source, "silu") if is_recurrent(source) else Attention.read(source, head_norms=True, gated=True)
    )
    return [
        Normed.read(source, "attn_norm", mixer),
        Normed.read(source, "post_attention_norm", Moe.read(source, shared=True)),
    ]
