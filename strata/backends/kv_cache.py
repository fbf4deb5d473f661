"""Lays out one attention layer's KV cache in pages. kernels/kv_cache.h moves them."""

import numpy as np

from strata.backends.memory import Memory
from strata.backends.shapes import KV_GROUP, MAX_HEAD_SIZE, AttentionShape, KvOptions
from strata.backends.steps import KvCache


def allocate_cache(memory: Memory, shape: AttentionShape, positions: int, kv: KvOptions) -> KvCache:
    int8 = kv.dtype == "int8"
    side_bytes = shape.head_size + 2 * MAX_HEAD_SIZE // KV_GROUP if int8 else 2 * shape.head_size
    page_bytes = 2 * side_bytes * shape.page_size
    pages = -(-positions // shape.page_size)
    slots = -(-kv.resident // shape.page_size) if kv.resident and shape.indexer else pages
    cache = KvCache(page_size=shape.page_size, page_bytes=page_bytes, page_count=pages, int8=int8)
    if slots >= pages:
        return cache._replace(pages=memory.allocate_vram(shape.kv_heads * pages * page_bytes, sparse=True))

    empty_tags = np.zeros((slots, 2), np.int32)
    tags = memory.allocate_vram(empty_tags.nbytes, sparse=True)
    memory.upload(tags, empty_tags)
    return cache._replace(
        pages=memory.allocate_mapped(shape.kv_heads * pages * page_bytes),
        slots=memory.allocate_vram(shape.kv_heads * slots * page_bytes, sparse=True),
        tags=tags,
        slot_count=slots,
    )
