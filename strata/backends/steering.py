"""What the policies ask of a backend inside a decode window."""

from collections.abc import Sequence
from dataclasses import dataclass

from strata.pack.tensor import Tensor


@dataclass(frozen=True)
class GuestRules:
    """Of Foresight's spare VRAM slots. kernels/foresight.h applies them."""

    slots: int  # per layer
    budget: int  # copies per window
    depth: int  # windows that a guest stays after its last use


@dataclass(frozen=True)
class Steering:
    skip_rank: int = 0  # tail skip drops an expert outside VRAM that no token ranks better than this; 0 is off
    routers: Sequence[Tensor] = ()  # each layer's, for lookahead; none turns that off
    on_host_thread: bool = False  # where lookahead predicts, if not within the pass
    guests: GuestRules | None = None
    preloads: int = 0  # predicted experts of each layer, to copy into the VRAM cache
