"""Every CUDA source compiles with NVRTC 12 for the oldest supported GPU. Needs no GPU."""

import ctypes
import re
from importlib import metadata

import pytest

from strata.backends import steps
from strata.backends.cuda.cache import Cache
from strata.backends.cuda.experts import (
    DISPATCH,
    FORESEE,
    HANDOFF,
    LINE_UP,
    TASK_BYTES,
    Split,
    TaskList,
    expert_launches,
)
from strata.backends.cuda.fusion import fused_launches
from strata.backends.cuda.launches import CONVOLVE, ROWS, deltanet_launch, launches_of
from strata.backends.cuda.modules import OPTIONS, Module
from strata.backends.steps import REPACKED, Matrix
from strata.pack.formats import FORMATS
from strata.paths import shipped

Q8_0 = 8


def step_with(kind, **fields):
    return kind(**dict.fromkeys(kind._fields, 1) | fields)


def product(tokens, format, cols):
    return launches_of(steps.Matmul.of([(Matrix(0, format, 10**5, cols), 0)], 0, tokens))[0].module


def resident(tokens):
    step = step_with(steps.Experts, tokens=tokens, parts=(Matrix(0, Q8_0, 640, 2560),) * 3, ahead=steps.Ahead())
    return expert_launches(step, Split(), step_with(steps.Route), routes=False, ahead=None).resident


ATTENTION_STEPS = [
    *(step_with(steps.Select, tokens=tokens, heads=4, size=128, batch=64) for tokens in (1, 64)),
    *(
        step_with(steps.Attention, tokens=tokens, head_size=size, selection=steps.Selection(), cache=cache)
        for tokens, size, cache in [
            (1, 8, steps.KvCache(page_size=32)),
            (1, 256, steps.KvCache(page_size=4, int8=True)),
            (64, 256, steps.KvCache(page_size=4)),
        ]
    ),
]
MERGING = [
    steps.Matmul.of([(Matrix(0, Q8_0, 64, 320), 8)], 0, 2),
    steps.Merge(x=4, logits=8, y=12, tokens=2, streams=4, width=16),
]
MODULES = [
    ROWS,
    CONVOLVE,
    deltanet_launch(step_with(steps.DeltaNet, size=16)).module,
    deltanet_launch(
        step_with(steps.DeltaNet, size=128), *map(step_with, (steps.Convolve, steps.Norm, steps.Activate))
    ).module,
    next(fused_launches(MERGING)).module,
    DISPATCH,
    FORESEE,
    HANDOFF,
    LINE_UP,
    *dict.fromkeys(launch.module for step in ATTENTION_STEPS for launch in launches_of(step)),
    launches_of(step_with(steps.Embed, table=Matrix(0, Q8_0)))[0].module,
    *(product(1, format, 256) for format in [*FORMATS, *REPACKED]),
    *(product(tokens, Q8_0, cols) for tokens, cols in [(1, 10240), (2, 2560), (8, 256), (64, 256), (512, 256)]),
    *(launch.module for tokens in (1, 8, 64) for launch in resident(tokens)),
]


@pytest.fixture(scope="module")
def nvrtc():
    try:
        files = metadata.files("nvidia-cuda-nvrtc-cu12")
    except metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-nvrtc-cu12, from the dev extra")
    libraries = {file.name: str(file.locate()) for file in files}
    ctypes.CDLL(next(path for name, path in libraries.items() if name.startswith("libnvrtc-builtins.so")))
    return ctypes.CDLL(libraries["libnvrtc.so.12"])


def compile_source(nvrtc, source, architecture="sm_75"):
    """NVRTC's status and log."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"module.cu", 0, None, None) == 0
    options = [option.encode() for option in (*OPTIONS, f"--gpu-architecture={architecture}")]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return status, log.value.decode()


@pytest.mark.parametrize("module", MODULES, ids=lambda m: "-".join([m.file, *(str(value) for _, value in m.macros)]))
def test_compiles(nvrtc, module):
    status, log = compile_source(nvrtc, module.source())
    assert status == 0, log


def test_no_source_is_left_out():
    assert {module.file for module in MODULES} == {path.name for path in shipped("kernels").glob("cuda/*.cu")}


def test_the_early_start_compiles_where_the_gpu_has_it(nvrtc):
    status, log = compile_source(nvrtc, product(1, Q8_0, 256).source(), "sm_90")
    assert status == 0, log


def test_every_kernel_that_may_start_early_awaits_its_inputs():
    """One that did not would race only on the GPUs that start kernels early."""
    for path in shipped("kernels").glob("cuda/*.cu"):
        if Module(path.name).awaits_inputs:
            bodies = re.findall(r"^KERNEL .*?^}", path.read_text(), re.M | re.S)
            assert bodies and all(re.search(r"await_inputs\(\)|= product\(", body) for body in bodies), path.name


def test_python_and_cuda_agree_on_the_size_of_each_struct(nvrtc):
    words = {step: len(step._fields) for step in [*steps.Step.__args__, Split, TaskList]}
    matrix = len(steps.Matrix._fields)
    words[steps.Embed] += matrix - 1
    words[steps.Matmul] += steps.MATMUL_FANOUT * (matrix + 1) - 2
    words[steps.Select] += 4
    words[Split] += 2 * (len(Cache._fields) - 1)
    words[steps.Attention] += 4 + len(steps.KvCache._fields) - 1
    words[steps.Experts] += 4 * matrix - 1  # the parts, and the router ahead
    sizes = {step.__name__: 8 * count for step, count in words.items()} | {"Task": TASK_BYTES}
    checks = "".join(f'static_assert(sizeof({name}) == {size}, "{name}");\n' for name, size in sizes.items())
    status, log = compile_source(nvrtc, HANDOFF.source() + checks)
    assert status == 0, log
