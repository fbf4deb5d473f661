"""Adds up what one kind of memory has to hold."""

from collections import Counter

from strata.errors import StrataError


class Ledger:
    def __init__(self, name: str, free: int, headroom: int = 0) -> None:
        self._name, self._free, self._headroom = name, free, headroom
        self.parts = Counter[str]()

    def room(self, beside: int = 0) -> int:
        """For whatever is automatic."""
        return max(0, self._free - self._headroom - beside - self.parts.total())

    def charge(self, key: str, expert_bytes: int) -> None:
        self.parts[f"experts in {key}"] = expert_bytes
        if (needed := self.parts.total()) > self._free:
            parts = ", ".join(f"{name} {mib(size)}" for name, size in self.parts.items() if size)
            raise StrataError(
                f"Not enough {self._name}: {mib(needed)} are needed ({parts}) and {mib(self._free)} are free. "
                f"Lower {key}, kv.max_context or prefill.chunk."
            )


def mib(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"
