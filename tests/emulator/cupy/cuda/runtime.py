"""VRAM is host memory."""

import ctypes
import mmap
import threading
from types import SimpleNamespace

memcpyDefault = hostAllocMapped = 0
capture = threading.local()
_TOTAL_BYTES, _POISONED_BYTES = 8 << 30, 16 << 20
_blocks = {}


class CUDARuntimeError(RuntimeError):
    pass


def submit(function, *arguments):
    if hasattr(capture, "graph"):
        capture.graph.append((function, arguments))
    else:
        function(*arguments)


def malloc(count):
    if count > memGetInfo()[0]:
        raise CUDARuntimeError("out of memory")
    block = mmap.mmap(-1, count)
    _blocks[address := ctypes.addressof(ctypes.c_char.from_buffer(block))] = block
    ctypes.memset(address, 0xFF, min(count, _POISONED_BYTES))  # What has not been written reads as NaN.
    return address


def hostAlloc(count, flags):
    return malloc(count)


free = freeHost = _blocks.pop


def hostRegister(address, count, flags):
    if not count:
        raise CUDARuntimeError("invalid value")


def hostUnregister(address):
    pass


def pointerGetAttributes(address):
    return SimpleNamespace(devicePointer=address)


def memcpyAsync(target, source, count, kind, stream):
    submit(ctypes.memmove, target, source, count)


def memcpy2DAsync(target, target_pitch, source, source_pitch, width, height, kind, stream):
    for row in range(height):
        submit(ctypes.memmove, target + row * target_pitch, source + row * source_pitch, width)


def memGetInfo():
    return _TOTAL_BYTES - sum(map(len, _blocks.values())), _TOTAL_BYTES


def getDeviceProperties(device):
    return {"name": b"Emulated GPU", "major": 7, "minor": 5, "multiProcessorCount": 2}


def driverGetVersion():
    return 12000
