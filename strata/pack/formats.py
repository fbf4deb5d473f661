"""The weight formats that the kernels read. kernels/formats.h lists the same ones."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str
    id: int  # in GGUF
    block: int  # weights per block
    block_bytes: int

    def bytes_of(self, weights: int) -> int:
        return weights // self.block * self.block_bytes


FORMATS = {
    format.id: format
    for format in [
        Format("F32", 0, 1, 4),
        Format("F16", 1, 1, 2),
        Format("BF16", 30, 1, 2),
        Format("Q8_0", 8, 32, 34),
    ]
}


def type_name(type_id: int) -> str:
    """What GGUF calls a type, whether or not we read it."""
    from gguf import GGMLQuantizationType

    return next((known.name for known in GGMLQuantizationType if known == type_id), f"number {type_id}")
