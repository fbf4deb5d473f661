"""An opened model file: checked access to its metadata and tensors."""

import math
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from strata.errors import StrataError
from strata.pack.gguf_file import read_gguf
from strata.pack.tensor import Tensor
from strata.pack.tokenizer import Tokenizer

Number = TypeVar("Number", int, float)


class Pack:
    def __init__(self, path: Path) -> None:
        file = read_gguf(path)
        self.path, self.fingerprint = path, file.fingerprint
        self.metadata, self.tensors = file.metadata, file.tensors
        self.architecture = str(self.metadata.get("general.architecture"))
        self._used: set[str] = set()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.metadata, self.path)

    def count(self, key: str, default: int | None = None) -> int:
        """A positive integer among the architecture's own keys."""
        return self._positive(key, int, default)

    def number(self, key: str, default: float | None = None) -> float:
        return self._positive(key, float, default)

    def _positive(self, key: str, kind: type[Number], default: Number | None) -> Number:
        key = f"{self.architecture}.{key}"
        value = self.metadata.get(key, default)
        if value is None:
            raise self.error(f"the metadata lacks {key}. Convert the model again.")
        if not isinstance(value, int | kind) or not 0 < value < math.inf:
            raise self.error(f"{key} is {value!r:.60}, where a positive {kind.__name__} is needed.")
        return kind(value)

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """The tensor, if it has that shape. None stands for any length."""
        tensor = self.tensors.get(name)
        if tensor is None:
            raise self.error(f"tensor {name} is missing. Convert the model again.")
        if len(shape) != len(tensor.shape) or any(n not in (None, m) for n, m in zip(shape, tensor.shape, strict=True)):
            raise self.error(
                f"tensor {name} has the shape {list(tensor.shape)}, but the metadata implies {list(shape)}."
            )
        self._used.add(name)
        return tensor

    def refuse_unused_tensors(self) -> None:
        """A weight that the model's code passes over would give wrong tokens without a word."""
        if unused := sorted(self.tensors.keys() - self._used):
            raise self.error(f"this variant of {self.architecture} is unsupported: it has the tensor {unused[0]}.")

    def error(self, detail: str) -> StrataError:
        return StrataError(f"{self.path}: {detail}")
