"""Granite MoE: a plain pre-norm stack with four constant multipliers."""

from typing import NamedTuple

from strata.backends.ops import MAX_WINDOW, Activation, Backend, Ops, Weight
from strata.models.geometry import attention_shape, expert_layout, qkv_tensors, row_length
from strata.pack.pack import Pack
from strata.pack.tensor import Tensor


class Block(NamedTuple):
    """Tensors in the file, or the same as a backend's weights."""

    attention_norm: Weight
    q: Weight
    k: Weight
    v: Weight
    out: Weight
    experts_norm: Weight
    router: Weight


class GraniteMoe:
    def __init__(self, pack: Pack) -> None:
        self.width, self.inner = row_length(pack, "embedding_length"), row_length(pack, "feed_forward_length")
        self.attention = attention_shape(pack)
        self.experts = expert_layout(pack, pack.count("block_count"), self.width, self.inner)
        self.eps = pack.number("attention.layer_norm_rms_epsilon")
        self.embedding_scale = pack.number("embedding_scale", 1.0)
        self.residual_scale = pack.number("residual_scale", 1.0)
        self.logit_scale = pack.number("logit_scale", 1.0)

        self.embedding = pack.tensor("token_embd.weight", None, self.width)
        self.vocabulary = self.embedding.shape[0]
        self.blocks = [self._block(pack, f"blk.{layer}.") for layer in range(self.experts.layers)]
        self.output_norm = pack.tensor("output_norm.weight", self.width)
        self.output = pack.tensor("output.weight", *self.embedding.shape) if "output.weight" in pack.tensors else None

    def _block(self, pack: Pack, prefix: str) -> Block:
        q, k, v = qkv_tensors(pack, prefix, self.attention, self.width)
        return Block(
            pack.tensor(f"{prefix}attn_norm.weight", self.width),
            q,
            k,
            v,
            pack.tensor(f"{prefix}attn_output.weight", self.width, q.shape[0]),
            pack.tensor(f"{prefix}ffn_norm.weight", self.width),
            pack.tensor(f"{prefix}ffn_gate_inp.weight", self.experts.experts, self.width),
        )

    def kv_bytes(self, positions: int) -> int:
        return len(self.blocks) * self.attention.cache_bytes(positions)

    def work_bytes(self, tokens: int) -> int:
        per_token = 8 * self.width + self.experts.used * (self.width + self.inner + len(self.blocks))
        # Blocks are powers of two, and those of shorter passes stay: up to four times the floats in use.
        return 4 * 4 * (tokens * per_token + MAX_WINDOW * self.vocabulary)

    def load(self, backend: Backend, positions: int) -> "GraniteNetwork":
        return GraniteNetwork(self, backend, positions)


class GraniteNetwork:
    def __init__(self, model: GraniteMoe, backend: Backend, positions: int) -> None:
        def load(tensor: Tensor) -> Weight:
            return backend.matrix(tensor) if len(tensor.shape) == 2 else backend.vector(tensor.floats())

        self._model = model
        self._embedding = load(model.embedding)
        self._blocks = [Block(*map(load, block)) for block in model.blocks]
        self._caches = [backend.kv_cache(model.attention, positions) for _ in model.blocks]
        # Dividing the norm's weight divides the logits, with no pass over them.
        self._output_norm = backend.vector(model.output_norm.floats() / model.logit_scale)
        self._output = load(model.output) if model.output else self._embedding

    def trunk(self, ops: Ops) -> Activation:
        eps, residual_scale = self._model.eps, self._model.residual_scale
        x = ops.embed(self._embedding, self._model.embedding_scale)
        for layer, (block, cache) in enumerate(zip(self._blocks, self._caches, strict=True)):
            q, k, v = ops.matmul(ops.norm(x, block.attention_norm, eps), block.q, block.k, block.v)
            [attended] = ops.matmul(ops.attention(q, k, v, cache), block.out)
            x = ops.add(x, attended, residual_scale)

            normed = ops.norm(x, block.experts_norm, eps)
            [router_logits] = ops.matmul(normed, block.router)
            x = ops.add(x, ops.experts(normed, ops.route(router_logits, layer)), residual_scale)
        return x

    def head(self, ops: Ops, x: Activation) -> Activation:
        [logits] = ops.matmul(ops.norm(x, self._output_norm, self._model.eps), self._output)
        return logits
