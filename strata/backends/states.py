"""The state of all sequences, apart from the weights: a slot of recurrent state for each, and one pool of KV blocks."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import accumulate, groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from strata.backends import steps
from strata.backends.lending import lend
from strata.backends.limits import HEAD_PART, KV_BLOCK, KV_GROUP, KV_SPAN, RING_TOKENS
from strata.backends.memory import Memory, Rows, address_of
from strata.backends.ops import ONE_SLOT, SlotOptions
from strata.backends.shapes import AttentionShape, IndexerShape, KvOptions, LatentShape, SavedShape, StateShape
from strata.platform.structs import dtype_of

_SPAN_BLOCKS = KV_SPAN // KV_BLOCK


class NativeStates:
    def __init__(
        self, memory: Memory, shapes: Sequence[StateShape], positions: int, kv: KvOptions, slots: SlotOptions = ONE_SLOT
    ) -> None:
        self._memory, self.positions = memory, positions
        self.slots, self.blocks = slots.count, -(-positions // KV_BLOCK)
        self.pool_positions, self.borrowed_blocks = self.blocks * KV_BLOCK, 0
        self._blocks = np.tile(np.arange(self.blocks, dtype=np.int32), (self.slots, 1))  # This is the table's copy.
        self.table = steps.BlockTable(memory.hold(self._blocks), self.blocks)
        self.addresses: dict[StateShape, int] = {}  # These are of saved activations, and of indexers' keys.
        self.buffers: dict[StateShape, list[steps.PerSlot]] = {}
        self.caches: dict[AttentionShape, steps.KvCache] = {}
        self.tables: dict[AttentionShape, steps.BlockTable] = {}
        self.ropes = dict.fromkeys(shapes, steps.Rope())
        self._recurrent: list[tuple[list[int], int]] = []  # What cannot rewind has each slot's address, and bytes.
        self._cells: list[Rows] = []  # Each state that is kept by position has the rows of the pool's first block.
        self._shelves: list[tuple[int, int, int]] = []  # A kept row has its address, its copies' address, and bytes.
        self._saved_slot = 0  # The kept rows are this slot's.
        self._spare: Future[NDArray[np.uint8]] | None = None  # The next checkpoint goes there.
        for shape in shapes:
            if isinstance(shape, AttentionShape | IndexerShape) and shape.rope.dimensions:
                table, rope = shape.rope.frequencies(), shape.rope
                self.ropes[shape] = steps.Rope(memory.hold(table), table.size, rope.neighbours, float(rope.magnitude))
            if isinstance(shape, IndexerShape):
                self._add_keys(shape)
            if isinstance(shape, SavedShape):
                self._add_saved(shape)
        in_vram = self._add_caches([shape for shape in shapes if isinstance(shape, AttentionShape)], kv, slots)
        self._add_slots(shapes, in_vram if slots.borrows else None)
        self.span_bytes = _SPAN_BLOCKS * sum(rows.width * rows.height for rows in self._cells)
        self.checkpoint_bytes = sum(size for _, size in self._recurrent)

    def assign_blocks(self, slot: int, blocks: Sequence[int], first: int = 0) -> None:
        (entries := self._blocks[slot, first : first + len(blocks)])[:] = blocks
        self._memory.upload(self.table.blocks + 4 * (slot * self.blocks + first), entries)

    def copy_block(self, target: int, source: int) -> None:
        self._memory.copy_rows((_run(rows, target, 1), _run(rows, source, 1)) for rows in self._cells)
        self._forget_resident_pages()

    def prepare_checkpoint(self) -> None:
        self._spare = self._spare or self._memory.touch_ahead(self.checkpoint_bytes)

    def checkpoint(self, slot: int) -> list[NDArray[np.uint8]]:
        spare, self._spare = self._spare, None
        whole = spare.result() if spare else np.empty(self.checkpoint_bytes, np.uint8)
        bounds = accumulate((size for _, size in self._recurrent), initial=0)
        copies = [whole[start:end] for start, end in pairwise(bounds)]
        self._memory.copy_apart([(address_of(copy), at, copy.size) for copy, at in self._places(copies, slot)])
        return copies

    def restore(self, slot: int, checkpoint: list[NDArray[np.uint8]]) -> None:
        self._memory.copy_apart([(at, address_of(copy), copy.size) for copy, at in self._places(checkpoint, slot)])

    def read_span(self, slot: int, index: int, end: int) -> NDArray[np.uint8]:
        cells = np.zeros(self.span_bytes, np.uint8)
        self._memory.copy_rows(self._span_rows(slot, index, end, cells))
        return cells

    def write_span(self, slot: int, index: int, end: int, cells: NDArray[np.uint8]) -> None:
        self._memory.copy_rows((pooled, copy) for copy, pooled in self._span_rows(slot, index, end, cells))
        self._forget_resident_pages()

    def turn_to(self, slot: int, rows: range = range(0)) -> None:
        copies = []
        if slot != self._saved_slot:
            for row, shelf, size in self._shelves:
                copies += [(shelf + self._saved_slot * size, row, size), (row, shelf + slot * size, size)]
        if rows.start:  # They go one by one, since the two ranges may overlap.
            for shape, start in self.addresses.items():
                if isinstance(shape, SavedShape) and not shape.is_kept and shape.rows >= rows.stop:
                    size = 4 * shape.width
                    copies += [(start + to * size, start + at * size, size) for to, at in enumerate(rows)]
        if copies:
            self._memory.copy_all(copies)
        self._saved_slot = slot

    def _span_rows(self, slot: int, index: int, end: int, cells: NDArray[np.uint8]) -> Iterator[tuple[Rows, Rows]]:
        """Yields the rows of each state, in `cells` and in the pool, for each run of neighbouring blocks."""
        blocks = self._blocks[slot, : -(-end // KV_BLOCK)][index * _SPAN_BLOCKS :][:_SPAN_BLOCKS].tolist()
        for _, neighbours in groupby(enumerate(blocks), lambda each: each[1] - each[0]):
            (at, block), *rest = neighbours
            address = address_of(cells)
            for rows in self._cells:
                copy = rows._replace(address=address, pitch=_SPAN_BLOCKS * rows.width)
                yield _run(copy, at, 1 + len(rest)), _run(rows, block, 1 + len(rest))
                address += copy.pitch * rows.height

    def _places(self, copies: list[NDArray[np.uint8]], slot: int) -> list[tuple[NDArray[np.uint8], int]]:
        self.turn_to(slot)
        return [(copy, homes[slot]) for copy, (homes, _) in zip(copies, self._recurrent, strict=True)]

    def _forget_resident_pages(self) -> None:
        for cache in self.caches.values():
            if cache.resident:
                self._memory.upload(cache.tags, np.zeros(cache.resident_count, dtype_of(steps.PageTag)))

    def _add_keys(self, shape: IndexerShape) -> None:
        key_bytes = 4 * self.pool_positions // shape.block_size * shape.size
        self.addresses[shape] = self._memory.allocate_vram(key_bytes, sparse=True)
        runs = shape.size // (self._memory.key_lanes or shape.size)
        self._cells.append(Rows(self.addresses[shape], key_bytes // runs, key_bytes // runs // self.blocks, runs))

    def _add_saved(self, shape: SavedShape) -> None:
        address = self.addresses[shape] = self._memory.allocate_vram(shape.rows * (size := 4 * shape.width))
        if shape.is_kept:
            self._recurrent.append(([address] * self.slots, size))
            if self.slots > 1:
                self._shelves.append((address, self._memory.allocate_vram(self.slots * size), size))

    def _add_caches(self, shapes: list[AttentionShape], kv: KvOptions, slots: SlotOptions) -> list[Rows]:
        """Returns the pool's cells in VRAM. They share an allocation with the rings, whose tables may lead there."""
        memory, sizes, in_vram = self._memory, [], []
        for shape in (shapes := sorted(shapes, key=lambda shape: not shape.window)):
            blocks = min(-(-(shape.window + RING_TOKENS) // KV_BLOCK), self.blocks) if shape.window else self.blocks
            cache = self.caches[shape] = _cache_of(shape, kv, blocks)
            copies = slots.count if shape.window and not slots.borrows else 1
            sizes.append(copies * shape.kv_heads * (cache.resident_count or cache.page_count) * cache.page_bytes)
        start = memory.allocate_vram(sum(sizes), sparse=True) if sizes else 0
        for shape, address in zip(shapes, accumulate(sizes, initial=start), strict=False):
            cache = self.caches[shape]._replace(pages=address)
            pitch = cache.page_count * cache.page_bytes
            if cache.resident_count:
                tags = memory.hold(np.zeros(cache.resident_count, dtype_of(steps.PageTag)))
                cache = cache._replace(
                    pages=memory.allocate_mapped(shape.kv_heads * pitch), resident=address, tags=tags
                )
            self.caches[shape], self.tables[shape] = cache, self.table
            if not shape.window:
                self._cells.append(Rows(cache.pages, pitch, pitch // self.blocks, shape.kv_heads))
                in_vram += self._cells[-1:] * (not cache.resident)
        return in_vram

    def _add_slots(self, shapes: Sequence[StateShape], lenders: list[Rows] | None) -> None:
        """Gives each slot the state that cannot rewind: in memory of its own, or past slot 0 in the `lenders`."""
        rings = {shape: cache for shape, cache in self.caches.items() if shape.window}
        others = [shape for shape in shapes if not isinstance(shape, AttentionShape | SavedShape)]
        buffers = [(shape, size) for shape in others for size in shape.buffers]
        ring_bytes = [shape.kv_heads * cache.page_count * cache.page_bytes for shape, cache in rings.items()]
        places: Iterator[tuple[int, int]] = iter(())
        if lenders is not None:
            padded = [size + cache.page_bytes for size, cache in zip(ring_bytes, rings.values(), strict=True)]
            loan = lend([*(size for _, size in buffers), *padded], lenders, self.blocks)
            self.borrowed_blocks, places = loan.blocks, iter(loan.places)

        def per_slot(first: int, size: int) -> steps.PerSlot:
            return steps.PerSlot(first, *next(places, (first + size, size)))

        for shape, size in buffers:
            first = self._memory.allocate_vram(size * (self.slots if lenders is None else 1), sparse=True)
            self.buffers.setdefault(shape, []).append(buffer := per_slot(first, size))
            self._recurrent.append((list(map(buffer.of, range(self.slots))), size))
        for (sliding, cache), size in zip(rings.items(), ring_bytes, strict=True):
            self._add_ring(sliding, per_slot(cache.pages, size), size)

    def _add_ring(self, shape: AttentionShape, ring: steps.PerSlot, size: int) -> None:
        """A sliding window's table leads round a few blocks. They cannot rewind, so checkpoints hold them."""
        cache = self.caches[shape]
        firsts = [-(-(ring.of(slot) - cache.pages) // cache.page_bytes) for slot in range(self.slots)]
        table = np.add.outer(firsts, np.arange(self.blocks) % cache.page_count).astype(np.int32)
        self.tables[shape] = self.table._replace(blocks=self._memory.hold(table))
        self._recurrent.append(([cache.pages + first * cache.page_bytes for first in firsts], size))


def _run(rows: Rows, first: int, count: int) -> Rows:
    """Returns the rows of several neighbouring blocks, given those of block 0."""
    return rows._replace(address=rows.address + first * rows.width, width=count * rows.width)


def latent_cell_bytes(shape: LatentShape, int8: bool) -> int:
    """The GPU reads a cell in pieces of 16 bytes."""
    return -(-(shape.head_size + 2 * -(-shape.head_size // KV_GROUP) if int8 else 2 * shape.head_size) // 16) * 16


def _cache_of(shape: AttentionShape, kv: KvOptions, blocks: int) -> steps.KvCache:
    """Returns a cache's sizes, without its addresses."""
    int8, pages = kv.dtype == "int8", blocks * KV_BLOCK // shape.page_size
    scales = -(-shape.head_size // HEAD_PART) * HEAD_PART // KV_GROUP
    page_bytes = 2 * (shape.head_size + 2 * scales if int8 else 2 * shape.head_size) * shape.page_size
    if isinstance(shape, LatentShape):
        page_bytes = latent_cell_bytes(shape, int8) * -(-shape.page_size // shape.ratio)
    resident = -(-kv.resident // shape.page_size) if kv.resident and shape.indexer else pages
    return steps.KvCache(0, 0, 0, shape.page_size, page_bytes, pages, resident * (resident < pages), int8)
