"""A model's passes on a backend: decode windows and prompt chunks, each recorded once for its width."""

from strata.backends.ops import Activation, Backend, Ops, Program
from strata.backends.shapes import MAX_WINDOW
from strata.engine.mtp_drafter import MtpDrafter
from strata.models.model import Network


class Passes:
    def __init__(self, backend: Backend, network: Network, drafter: MtpDrafter | None, widest: int, chunk: int) -> None:
        """Recording compiles and allocates. These widths cover every kernel, so no request is timed with that."""
        self._backend, self._network, self._drafter = backend, network, drafter
        self._windows = {width: backend.record(self._all_logits, width, steered=True) for width in range(1, widest + 1)}
        widths = sorted({MAX_WINDOW // 2, MAX_WINDOW, chunk})
        self._chunks = {width: backend.record(self._last_logits, width) for width in widths}

    def window(self, width: int) -> Program:
        """It gives every token's logits."""
        assert width <= MAX_WINDOW
        if width not in self._windows:
            self._windows[width] = self._backend.record(self._all_logits, width, steered=True)
        return self._windows[width]

    def chunk(self, width: int) -> Program:
        """It gives the last token's logits."""
        return self._chunks.get(width) or self._backend.record(self._last_logits, width)

    def _all_logits(self, ops: Ops) -> Activation:
        return self._network.head(ops, self._trunk(ops))

    def _last_logits(self, ops: Ops) -> Activation:
        return self._network.head(ops, ops.last(self._trunk(ops)))

    def _trunk(self, ops: Ops) -> Activation:
        hidden = self._network.trunk(ops)
        if self._drafter:
            self._drafter.keep(ops, hidden)
        return hidden
