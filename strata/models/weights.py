"""A model's dense weights on a backend, which all sequences share, and the forward functions over them."""

from functools import partial

from strata.backends.limits import MAX_WINDOW
from strata.backends.ops import Activation, Forward, Ops, Storage
from strata.backends.shapes import SavedShape, shapes_in
from strata.models.model import Keep, Model, every_row, load_tree
from strata.models.mtp import MtpHead


class HeadWeights:
    """An MTP head's cell i takes the trunk's state at position i and the token at i + 1.

    So a sequence's last cell stays open until the next token is known, and its state waits in a saved row.
    """

    def __init__(self, head: MtpHead, storage: Storage, chunk: int) -> None:
        self._head, self.token_ids = load_tree(head, storage), head.token_ids
        self._trunk = SavedShape(max(chunk, MAX_WINDOW), head.state_width, is_kept=False)
        self._open, self._chain = SavedShape(1, head.state_width), SavedShape(1, head.state_width, is_kept=False)
        self.shapes = [*shapes_in(head), self._trunk, self._open, self._chain]
        self.first_draft: Forward = partial(self._draft, self._open)
        self.next_draft: Forward = partial(self._draft, self._chain)

    def save_trunk(self, ops: Ops, hidden: Activation) -> None:
        ops.save(self._head.layer.state_of(ops, hidden), self._trunk)

    def fill(self, ops: Ops) -> Activation:
        """Writes the cells of the trunk's last pass. The last of them becomes the open one."""
        states = ops.load(self._trunk)
        self._head.layer.fill(ops, states)
        ops.save(ops.last(states), self._open)
        return ops.last(states)

    def close_cell(self, ops: Ops) -> Activation:
        """Writes the open cell without making a draft."""
        state = ops.load(self._open)
        self._head.layer.fill(ops, state)
        return state

    def _draft(self, saved: SavedShape, ops: Ops) -> Activation:
        state, x = self._head.layer(ops, ops.load(saved))
        ops.save(state, self._chain)
        [logits] = ops.matmul(x, self._head.output)
        return logits


class Weights:
    def __init__(self, model: Model, storage: Storage) -> None:
        self._network, self.shapes = load_tree(model.network, storage), shapes_in(model.network)
        self._head: HeadWeights | None = None

    def add_head(self, head: MtpHead, storage: Storage, chunk: int) -> HeadWeights:
        """From now on, every pass of the trunk saves its hidden states for that head."""
        self._head = HeadWeights(head, storage, chunk)
        self.shapes += self._head.shapes
        return self._head

    def all_logits(self, ops: Ops) -> Activation:
        return self._network.head(ops, self._trunk(ops, every_row))

    def last_logits(self, ops: Ops) -> Activation:
        keep: Keep = every_row if self._head else ops.tail
        return self._network.head(ops, ops.last(self._trunk(ops, keep)))

    def _trunk(self, ops: Ops, keep: Keep) -> Activation:
        hidden = self._network.trunk(ops, keep)
        if self._head:
            self._head.save_trunk(ops, hidden)
        return hidden
