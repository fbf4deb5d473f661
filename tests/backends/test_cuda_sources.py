"""Every CUDA source compiles with NVRTC 12 for the oldest supported GPU. Needs no GPU."""

import ctypes
import re
from importlib import metadata

import pytest

from strata.backends import forms, steps, structs
from strata.backends.cuda import structs as cuda_structs
from strata.backends.cuda.experts import DISPATCH, GROUP, HANDOFF, PREFETCH, expert_launches
from strata.backends.cuda.fusion import fused_launches
from strata.backends.cuda.launches import CONVOLVE, ROWS, STREAMS, deltanet_launch, launches_of
from strata.backends.cuda.modules import OPTIONS, Module
from strata.backends.cuda.structs import MoeArgs
from strata.backends.steps import Matrix
from strata.pack.formats import FORMATS
from strata.platform.paths import shipped
from strata.platform.structs import dtype_of

Q8_0 = 8
ACTIVATIONS = "x|y|q|k|v|a|b|qkv|beta|alpha|update|base|factor|logits|outputs|shared|served"
ACTIVATIONS += "|scores|rotated_q|partials|tasks|task_counts|pairs|hidden"


def step_with(kind, **fields):
    defaults = {"batch": steps.Batch()} if "batch" in kind._fields else {}
    return kind(**dict.fromkeys(kind._fields, 1) | defaults | kind._field_defaults | fields)


def product(tokens, format, cols, **options):
    return launches_of(steps.Matmul.of([(Matrix(0, format, 10**5, cols, **options), 0)], 0, tokens), 1)[0].module


def resident(tokens, format=Q8_0, cols=2560, bias=0):
    step = step_with(
        steps.Experts, tokens=tokens, parts=(Matrix(0, format, 640, cols, bias=bias),) * 3, ahead=steps.Ahead()
    )
    return expert_launches(step, MoeArgs(), None).resident


ATTENTION_STEPS = [
    step_with(
        steps.Attention,
        tokens=1,
        head_size=512,
        window=9,
        selection=steps.Selection(),
        cache=steps.KvCache(page_size=32, int8=True),
    ),
    *(step_with(steps.Select, tokens=tokens, heads=4, size=128, score_rows=64) for tokens in (1, 64)),
    *(
        step_with(steps.Attention, tokens=tokens, head_size=size, selection=steps.Selection(), cache=cache)
        for tokens, size, cache in [
            (1, 8, steps.KvCache(page_size=32)),
            (1, 256, steps.KvCache(page_size=4, int8=True)),
            (64, 256, steps.KvCache(page_size=4)),
        ]
    ),
]
ATTENTION_STEPS += [
    step_with(steps.LatentAttention, tokens=tokens, head_size=size, value_size=512, int8=int8)
    for tokens, size, int8 in [(1, 576, True), (64, 512, False)]
]
ATTENTION_STEPS += [step_with(steps.Select, tokens=64, heads=64, size=128, score_rows=64, weights=8)]
GATED_SUM = [
    steps.Matmul.of([(Matrix(0, Q8_0, 64, 320), 8)], 0, 2),
    steps.GatedSum(x=4, logits=8, y=12, tokens=2, streams=4, width=16),
]
MODULES = [
    ROWS,
    CONVOLVE,
    STREAMS,
    deltanet_launch(step_with(steps.DeltaNet, size=128, by_channel=True)).module,
    deltanet_launch(step_with(steps.DeltaNet, size=16)).module,
    deltanet_launch(
        step_with(steps.DeltaNet, size=128), *map(step_with, (steps.Convolve, steps.Norm, steps.Activate))
    ).module,
    next(fused_launches(GATED_SUM, 1)).module,
    DISPATCH,
    PREFETCH,
    HANDOFF,
    GROUP,
    *dict.fromkeys(launch.module for step in ATTENTION_STEPS for launch in launches_of(step, 1)),
    launches_of(step_with(steps.Embed, table=Matrix(0, Q8_0)), 1)[0].module,
    *(product(1, format, 256) for format in FORMATS),
    *(product(1, Q8_0, 256, repacked=blocks) for blocks in (2, 8)),
    *(product(tokens, Q8_0, cols) for tokens, cols in [(2, 27648), (2, 2560), (64, 256), (512, 256)]),
    *(product(512, format, 256) for format in (19, 30)),  # The largest grid must fit beside a wide tile.
    *(launch.module for tokens in (1, 8, 64) for launch in resident(tokens, bias=tokens > 1)),
    launches_of(steps.GroupedMatmul(steps.Matmul.of([(Matrix(0, Q8_0, 512, 192), 0)], 0, 1), 20), 1)[0].module,
    resident(8, format=1)[0].module,
    resident(8, format=19, cols=16384)[0].module,  # The longest rows and the largest grid must fit shared memory.
]


@pytest.fixture(scope="module")
def nvrtc():
    try:
        files = metadata.files("nvidia-cuda-nvrtc-cu12")
    except metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-nvrtc-cu12, from the dev extra")
    libraries = {file.name: str(file.locate()) for file in files}
    for pattern in (r"libnvrtc-builtins\.so.*|nvrtc-builtins64_\d+\.dll", r"libnvrtc\.so\.12|nvrtc64_120_0\.dll"):
        library = ctypes.CDLL(next(path for name, path in libraries.items() if re.fullmatch(pattern, name)))
    return library


def compile_source(nvrtc, source, architecture="sm_75"):
    """Returns NVRTC's status and log."""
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


@pytest.mark.parametrize("tokens", [1, 64])
def test_the_early_start_and_the_deeper_mma_compile_where_the_gpu_has_them(nvrtc, tokens):
    status, log = compile_source(nvrtc, product(tokens, Q8_0, 256).source(), "sm_90")
    assert status == 0, log


def racing_kernels(source):
    """Yields the kernels that do not call await_inputs() at their top level, or touch an activation before it."""
    for name, body in re.findall(r"^KERNEL (?:__launch_bounds__\(.*?\) )?(\w+)\((.*?)^}", source, re.M | re.S):
        before, *after = re.split(r"^    (?:await_inputs|multiply)\(", body, maxsplit=1, flags=re.M)
        field = rf"\b(?:s|before|then|route|moe)\.(?:{ACTIVATIONS})\b"
        pointers = [rf"\b{local}" for local in re.findall(rf"\*(\w+) = [^,;]*{field}", before)]
        if not after or re.search(rf"({'|'.join([field, *pointers])})\)*\[", before):
            yield name


def test_every_kernel_that_may_start_early_awaits_its_inputs_before_it_touches_them():
    """One that did not would race only on the GPUs that start kernels early."""
    for path in shipped("kernels").glob("cuda/*.cu"):
        if Module(path.name).awaits_inputs:
            assert "KERNEL" in path.read_text() and not list(racing_kernels(path.read_text())), path.name
    racing = "KERNEL add(Add s) {\n    const float *x = s.x + 4;\n    float first = x[0];\n    await_inputs();\n}"
    assert list(racing_kernels(racing)) == ["add"]


def test_python_and_cuda_agree_on_the_place_and_size_of_every_field(nvrtc):
    kinds = [
        kind
        for module in (steps, forms, structs, cuda_structs)
        for kind in vars(module).values()
        if isinstance(kind, type) and hasattr(kind, "_fields")
    ]
    checks = [
        f"static_assert(sizeof({kind.__name__}::{name}) == {dtype.itemsize} && "
        f"__INTADDR__(&(({kind.__name__} *)0)->{name}) == {offset});"
        for kind in kinds
        for name, (dtype, offset) in dtype_of(kind).fields.items()
    ]
    status, log = compile_source(nvrtc, HANDOFF.source() + "\n".join(checks))
    assert len(checks) > 200 and status == 0, log
