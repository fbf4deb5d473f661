"""The metadata and tensors that families share, checked against what the kernels take."""

from strata.backends.ops import HEAD_MULTIPLE, MAX_EXPERTS, MAX_HEAD_SIZE, MAX_USED, ROW_MULTIPLE, AttentionShape
from strata.pack.experts import ExpertLayout, layer_experts
from strata.pack.pack import Pack
from strata.pack.tensor import Tensor


def row_length(pack: Pack, key: str) -> int:
    length = pack.count(key)
    if length % ROW_MULTIPLE:
        raise pack.error(f"{key} is {length}; the kernels need a multiple of {ROW_MULTIPLE}.")
    return length


def attention_shape(pack: Pack) -> AttentionShape:
    heads = pack.count("attention.head_count")
    kv_heads = pack.count("attention.head_count_kv", heads)
    size = pack.count("attention.key_length", pack.count("embedding_length") // heads)
    if size % HEAD_MULTIPLE or size > MAX_HEAD_SIZE or heads % kv_heads or heads * size % ROW_MULTIPLE:
        raise pack.error(
            f"{heads} heads of size {size} over {kv_heads} KV heads are unsupported. The size must be a multiple of "
            f"{HEAD_MULTIPLE} up to {MAX_HEAD_SIZE}, and each KV head must serve the same number of heads."
        )
    if pack.count("rope.dimension_count", size) != size:
        raise pack.error("RoPE over part of a head is unsupported.")
    if (scaling := pack.metadata.get(f"{pack.architecture}.rope.scaling.type", "none")) != "none":
        raise pack.error(f"{scaling} RoPE scaling is unsupported.")
    scale = pack.number("attention.scale", size**-0.5)
    return AttentionShape(heads, kv_heads, size, scale, pack.number("rope.freq_base", 10_000.0))


def qkv_tensors(pack: Pack, prefix: str, shape: AttentionShape, width: int) -> list[Tensor]:
    """From the separate or the merged spelling."""
    q, kv = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    if f"{prefix}attn_qkv.weight" in pack.tensors:
        merged = pack.tensor(f"{prefix}attn_qkv.weight", q + 2 * kv, width)
        return [merged.rows(0, q), merged.rows(q, kv), merged.rows(q + kv, kv)]
    return [pack.tensor(f"{prefix}attn_{name}.weight", rows, width) for name, rows in [("q", q), ("k", kv), ("v", kv)]]


def expert_layout(pack: Pack, layers: int, width: int, inner: int) -> ExpertLayout:
    experts, used = pack.count("expert_count"), pack.count("expert_used_count")
    if experts > MAX_EXPERTS or used > min(experts, MAX_USED):
        raise pack.error(f"it uses {used} of {experts} experts; the kernels take up to {MAX_USED} of {MAX_EXPERTS}.")
    parts = [layer_experts(pack, f"blk.{layer}.", experts, width, inner) for layer in range(layers)]
    return ExpertLayout(parts, experts, used)
