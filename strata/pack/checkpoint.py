"""The weights of a Hugging Face checkpoint. The safetensors package needs torch to read BF16."""

import json
from pathlib import Path

from strata.errors import StrataError
from strata.pack.formats import FORMATS
from strata.pack.tensor import Tensor

_FLOATS = {format.name: format for format in FORMATS.values() if format.block == 1}


def read_checkpoint(folder: Path) -> dict[str, Tensor]:
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise StrataError(f"{folder} holds no .safetensors file.")
    return {tensor.name: tensor for file in files for tensor in _read_file(file)}


def _read_file(path: Path) -> list[Tensor]:
    size = path.stat().st_size
    with path.open("rb") as file:
        data_start = 8 + int.from_bytes(file.read(8), "little")
        if data_start > size:
            raise StrataError(f"{path} is truncated, or is no safetensors file. Download it again.")
        header = json.loads(file.read(data_start - 8))
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        if entry["dtype"] not in _FLOATS:
            raise StrataError(f"{path}: tensor {name} is {entry['dtype']}; strata converts {', '.join(_FLOATS)}.")
        tensor = Tensor(
            name, tuple(entry["shape"]), _FLOATS[entry["dtype"]], path, data_start + entry["data_offsets"][0]
        )
        if tensor.offset + tensor.nbytes > size:
            raise StrataError(f"{path} is truncated: it ends inside tensor {name}. Download it again.")
        tensors.append(tensor)
    return tensors
