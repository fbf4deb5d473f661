"""Qwen3.5 and 3.6 MoE: gated DeltaNet with gated attention in every fourth layer, and a shared expert."""

from strata.models.layers.attention import Attention
from strata.models.layers.deltanet import DeltaNet, is_recurrent
from strata.models.layers.embedding import Embedding
from strata.models.layers.moe import Moe, ResidentMoe
from strata.models.layers.mtp import DraftLayer, Join, PlainDraftLayer
from strata.models.layers.stack import Normed, read_stack
from strata.models.model import Model
from strata.models.source import Source
from strata.pack.pack import Pack


def read(pack: Pack) -> Model:
    return read_stack(Source(pack), _layer, pack.count("expert_feed_forward_length"))


def read_draft_layer(source: Source, trunk: Source, embedding: Embedding) -> DraftLayer:
    width, trunk_norm = source.width, trunk.vector("output_norm", source.width)
    own_norm = "nextn.shared_head_norm"
    return PlainDraftLayer(
        trunk_norm=trunk_norm,
        join=Join.read(source, embedding, streams=1),
        attention_norm=source.vector("attn_norm", width),
        attention=Attention.read(source, head_norms=True, gated=True),
        moe_norm=source.vector("post_attention_norm", width),
        moe=ResidentMoe.read(source),
        output_norm=source.vector(own_norm, width) if source.has(own_norm) else trunk_norm,
        eps=source.eps,
    )


def _layer(source: Source) -> list[Normed]:
    mixer = (
        DeltaNet.read(source, "silu") if is_recurrent(source) else Attention.read(source, head_norms=True, gated=True)
    )
    return [
        Normed.read(source, "attn_norm", mixer),
        Normed.read(source, "post_attention_norm", Moe.read(source, shared=True)),
    ]
