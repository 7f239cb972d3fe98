"""Every kernel compiles for Intel, AMD and NVIDIA GPUs. This needs compilers, but no GPU."""

import ast
import functools
import itertools
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import chess
import pytest
from support.hf_checkpoints import build_tiny_checkpoint
from support.lc0 import tiny_networks
from support.tiny_models import write_llama

import syclone
from syclone.chess import Network
from syclone.devices import Gemm
from syclone.devices.backends.compile_only import (
    create_compile_only_device,
    get_collected_launches,
    get_offline_toolchain,
)
from syclone.devices.blas.fallback import launch_fallback_gemm
from syclone.devices.compilers.offline import NoCompilerError
from syclone.devices.tuning import SimdGemmShape
from syclone.devices.tuning.config import update_tuning
from syclone.formats.lc0.reader import read_lc0_weights
from syclone.kernels.quant.types import WEIGHT_FORMATS
from syclone.lang import u32
from syclone.probe.checks import build_checks, record_checks
from syclone.tools.bandwidth import measure_read_bandwidth
from syclone.tools.export_kernels import collect_kernels
from syclone.utils.wheels import find_wheel_file

pytestmark = pytest.mark.xdist_group("builds")

INTEL_TARGETS = ["bmg-g21", "lnl-m", "acm-g10"]
TARGETS = [*INTEL_TARGETS, "pvc", "gfx90a", "gfx1100", "sm_75", "sm_80", "sm_90"]
FAMILIES = ["gemma4-moe", "gpt-oss-mxfp4", "qwen35moe"]
"""Together they contain every layer type."""

# Patterns for the int8 dot product, MMA and 16-byte load instructions.
_INTEL = r"\bdp4a ", r"\bdpas\.8x8 ", r"load\.ugm\.d32x4"
_NVIDIA = r"IDP\.4A", r"\bHG?MMA\.", r"LDG(STS)?\.E\S*\.128"
INSTRUCTIONS = {
    **dict.fromkeys(["acm-g10", "pvc", "bmg-g21"], _INTEL),
    "tgllp": (r"\bdp4a ", "", ""),
    "gfx90a": ("v_dot4c?_i32_i8", "v_mfma_f32_16x16x16f16", "global_load_dwordx4"),
    "gfx1030": ("v_dot4c?_i32_i8", "v_dot2c?_f32_f16", "global_load_dwordx4"),
    **dict.fromkeys(
        ["gfx1100", "gfx1201"], ("v_dot4_i32_iu8", "v_wmma_f32_16x16x16_f16", "global_load_b128")
    ),
    **dict.fromkeys(["sm_75", "sm_80", "sm_90"], _NVIDIA),
}
DOT, MATRIX, WIDE = range(3)
HOT = {
    "compute_gemv": (DOT, WIDE),
    "compute_mma_gemm": (MATRIX, WIDE),
    "compute_prefill_attention": (MATRIX, WIDE),
    "compute_decode_attention_simt": (WIDE,),
    "compute_decode_attention_mma": (MATRIX, WIDE),
}


def list_all_kernels():
    return {
        (path.stem, node.name)
        for path in Path(syclone.__file__).parent.rglob("*.py")
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if "kernel" in map(ast.unparse, getattr(node, "decorator_list", ()))
    }


def get_kernel_key(launch):
    return launch.kernel.function.__module__.rpartition(".")[2], launch.kernel.name


def compile_launches(device, launches, directory, *options):
    """Compile as one file, so that the compiler starts once. Return the output path and log."""
    toolchain, sources = get_offline_toolchain(device), []
    for index, launch in enumerate(launches):
        function = device.translate_launch(launch)
        function.name += f"_{index}"
        sources.append(toolchain.generate_source(function))
        options += tuple(
            x for x in toolchain.get_build_options(function).split() if x not in options
        )
    source, output = directory / f"all{toolchain.source_suffix}", directory / "all.out"
    source.write_text("\n".join(sources))
    try:
        messages = toolchain.compile_file(source, output, device.target, options)
    except NoCompilerError as error:
        if "compilers" in os.environ.get("SYCLONE_TEST_REQUIRE", "").split(","):
            raise
        pytest.skip(str(error))
    return output, messages


def compile_to_assembly(device, launch, directory, monkeypatch):
    """Return a kernel's assembly, and whether it spills registers."""
    directory.mkdir()
    if device.target.dialect == "opencl":
        monkeypatch.setenv("IGC_ShaderDumpEnable", "1")
        monkeypatch.setenv("IGC_DumpToCustomDir", f"{directory}{os.sep}")
        _, messages = compile_launches(device, [launch], directory)
        return max(directory.glob("*.asm")).read_text(), "spilled" in messages
    if device.target.dialect == "hip":
        text = compile_launches(device, [launch], directory, "-S")[0].read_text()
        return text, re.findall(r"private_segment_fixed_size: +(\d+)", text) != ["0"]
    binary, messages = compile_launches(device, [launch], directory, "--ptxas-options=-v")
    program = find_wheel_file(
        "nvidia-cuda-nvdisasm", "nvdisasm.exe" if os.name == "nt" else "nvdisasm"
    )
    text = subprocess.check_output([program or pytest.skip("no nvdisasm"), "-c", binary], text=True)
    return text, set(re.findall(r"(\d+) bytes spill", messages)) != {"0"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("builds")

    @functools.cache
    def get_path(name):
        if name in FAMILIES:
            return build_tiny_checkpoint(name, directory).path
        if name == "types":
            return write_llama(
                directory / "t.gguf",
                (*WEIGHT_FORMATS,),
                layer_count=4,
                hidden_size=256,
                intermediate_size=256,
                head_dim=64,
            )
        # The heads and the types of a Llama 3 in Q4_K_M.
        kv_heads = 1 if name == "grouped" else 2
        shape = {
            "hidden_size": 1024,
            "head_count": 8,
            "kv_head_count": kv_heads,
            "head_dim": 128,
            "intermediate_size": 1024,
        }
        kinds = ("Q4_K", "Q4_K", "Q4_K", "Q6_K")
        return write_llama(
            directory / f"{name}.gguf", kinds, layer_count=1, tie_embeddings=True, **shape
        )

    return get_path


@pytest.fixture(scope="module")
def collected(model, tmp_path_factory):
    """Maps a target to its device and the most heavily fused launch of each kernel."""
    path = tmp_path_factory.mktemp("chess") / "net.pb"
    networks = tiny_networks.build_attention_net(), tiny_networks.build_tower_net()
    all_weights = [
        read_lc0_weights(tiny_networks.write_net_file(path, network), "vanilla", "winner")
        for network in networks
    ]

    @functools.cache
    def collect_for_target(target):
        device = create_compile_only_device(target)
        for name in ["llama", *FAMILIES]:
            collect_kernels(model(name), device)
        collect_kernels(model(FAMILIES[0]), device, cache_type="q8_0")
        builtin = device.with_matmul("builtin")
        simt = builtin.disable_features([device.tuning.mma_intrinsic])
        simt = simt.with_tuning(replace(simt.tuning, threads=device.tuning.subgroup))
        for weights, variant in itertools.product(all_weights, (device, builtin, simt)):
            Network(weights, variant, "fp16", 1).evaluate([chess.Board()])
        gemm = {"simd_shape": SimdGemmShape(4, 2, 16)}
        simd_tuning = update_tuning(simt.tuning, lanes_per_row=1, gemm=gemm)
        collect_kernels(model("llama"), simt.with_tuning(simd_tuning))
        measure_read_bandwidth(device)
        record_checks(device, build_checks(device))
        unsupported = Gemm(*[device.alloc(u32, 4)] * 3, 1, 1, 2, 2, half=True, half_out=True)
        device.run(launch_fallback_gemm(unsupported, device.tuning.subgroup))
        launches = sorted(
            get_collected_launches(device).values(),
            key=lambda launch: len(launch.specialization_key),
        )
        return device, {get_kernel_key(launch): launch for launch in launches}

    return collect_for_target


def test_the_collected_launches_cover_every_kernel(collected):
    actual = {kernel for target in TARGETS for kernel in collected(target)[1]}
    assert actual == {kernel for kernel in list_all_kernels() if kernel[1] != "store_bytes"}


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles(collected, tmp_path, target):
    device, launches = collected(target)
    assert compile_launches(device, launches.values(), tmp_path)[0].stat().st_size


def test_every_kernel_may_be_cached_on_disk(collected):
    launches = [
        x for target in TARGETS for x in get_collected_launches(collected(target)[0]).values()
    ]
    assert {launch.kernel.name for launch in launches if not launch.is_persistent} == set()


@pytest.mark.parametrize("target", INTEL_TARGETS)
def test_every_specialization_in_the_probe_compiles(tmp_path, target):
    device = create_compile_only_device(target)
    record_checks(device, build_checks(device))
    assert (
        compile_launches(device, get_collected_launches(device).values(), tmp_path)[0]
        .stat()
        .st_size
    )


@pytest.mark.parametrize("target", ["acm-g10", "bmg-g21", "gfx90a", "sm_90"])
def test_every_tensor_type_compiles(model, tmp_path, target):
    device = create_compile_only_device(target)
    with syclone.load(model("types"), device, 32) as loaded:
        list(loaded.generate([0], 1))
    launches = [
        launch
        for launch in get_collected_launches(device).values()
        if launch.kernel.name == "compute_gemv"
    ]
    assert all(
        any(f"({kind}," in x.specialization_key for x in get_collected_launches(device).values())
        for kind in WEIGHT_FORMATS
    )
    assert compile_launches(device, launches, tmp_path)[0].stat().st_size


@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_hot_kernels_have_their_instructions_and_do_not_spill(model, tmp_path, monkeypatch, target):
    device, hot, failures = create_compile_only_device(target), {}, []
    for name in "llama", "grouped":
        collect_kernels(model(name), device)
    for launch in get_collected_launches(device).values():
        if launch.kernel.name in HOT:
            sizes = (
                launch._arguments_by_name.get(name)
                for name in ("block_tokens", "heads_per_group", "shape")
            )
            hot.setdefault((launch.kernel.name, *sizes), launch)
    mma_only = (
        set()
        if device.tuning.mma_intrinsic
        else {"compute_mma_gemm", "compute_decode_attention_mma"}
    )
    assert {name for name, *_ in hot} == HOT.keys() - mma_only
    for index, (key, launch) in enumerate(hot.items()):
        text, spills = compile_to_assembly(device, launch, tmp_path / str(index), monkeypatch)
        expected = [INSTRUCTIONS[target][kind] for kind in HOT[launch.kernel.name]]
        failures += [f"{key} spills"] * spills
        failures += [f"{key} waits after each wgmma"] * (
            0 < text.count("HGMMA") <= text.count("WARPGROUP.DEPBAR")
        )
        failures += [
            f"{key} lacks {pattern}" for pattern in expected if not re.search(pattern, text)
        ]
    assert not failures
