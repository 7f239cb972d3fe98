"""oneDNN, oneMKL and the builtin kernels: which is selected, and that their results agree."""

import ctypes
import logging
import shutil
import subprocess
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from support.buffers import make_random_matrix
from support.devices import require_device, run_checks
from support.numpy_reference import compute_llama_logits, compute_relative_error
from support.tiny_models import write_llama

import syclone
from syclone.devices import Gemm
from syclone.devices.device import INTEGER_WEIGHTS
from syclone.kernels.elementwise.fusion import ResidualAddPrologue, RowBuffer, materialize_rows
from syclone.kernels.quant.dequantize import INTEGER_WEIGHT_BITS, IntegerWeights, launch_dequantize
from syclone.lang import f32, u16, u32
from syclone.probe.blas import build_blas_checks

IDS = np.random.default_rng(2).integers(0, 301, 32).tolist()
pytestmark = pytest.mark.xdist_group("alchemist")


@pytest.fixture
def sycl(monkeypatch):
    for name in ("SYCLONE_MATMUL", "GGML_SYCL_DISABLE_DNN"):
        monkeypatch.delenv(name, raising=False)
    return require_device("alchemist")


def keep_library(device, name):
    """Return a variant of `device` with only the library `name`. "fallback" keeps none."""
    libraries = [library for library in device.blas.libraries if library.name == name]
    if name != "fallback" and not libraries:
        pytest.skip(f"{name} is not installed")
    return device.with_blas_libraries(*libraries)


class Spy:
    def __init__(self, name, library, rejects=lambda gemm: False):
        self.name, self.half, self.bound = name, library.half, []
        self._library, self._rejects = library, rejects

    def supports_gemm(self, gemm):
        return not self._rejects(gemm) and self._library.supports_gemm(gemm)

    def bind_gemm(self, gemm):
        self.bound.append(gemm)
        return self._library.bind_gemm(gemm)


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("libraries") / "m.gguf"
    return write_llama(path, ("Q4_0",), layer_count=1, tie_embeddings=True), compute_llama_logits(
        path, IDS
    )


def compute_logits(path, device, matmul=None):
    with syclone.load(path, device, 32, matmul=matmul) as model:
        return model.logits(IDS), model.shares[0].matmul


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(("half", "half_out"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("name", ["onednn", "onemkl", "fallback"])
def test_each_gemm_type(sycl, rng, name, half, half_out, batch):
    """A GEMM that the library does not support goes to the fallback kernel."""
    device = keep_library(sycl, name)
    a, b = (rng.integers(-9, 10, (batch, rows, 24)) for rows in (5, 7))
    kind, result = (np.float16 if x else np.float32 for x in (half, half_out))
    out = device.put(u32, np.full((batch, 5, 10), 99, result))
    operands = device.put(u32, a.astype(kind)), device.put(u32, b.astype(kind))
    gemm = Gemm(out, *operands, 5, 7, 24, 10, half, half_out, batch)
    assert half or name == "fallback" or device.find_blas_library(gemm).name == name
    device.run(gemm)
    actual = device.download(out).view(result).reshape(batch, 5, 10)
    np.testing.assert_array_equal(actual[..., :7], a @ b.transpose(0, 2, 1))
    assert (actual[..., 7:] == 99).all()


@pytest.mark.parametrize(
    ("name", "tolerance"), [("onednn", 2e-3), ("onemkl", 2e-3), ("builtin", 3e-2)]
)
def test_the_logits_are_the_same(sycl, tiny_model, name, tolerance):
    if name != "builtin":
        keep_library(sycl, name)
    actual, expected = compute_logits(tiny_model[0], sycl, name)
    assert expected == name and compute_relative_error(actual, tiny_model[1]) < tolerance


def test_an_unsupported_gemm_goes_to_the_next_library_and_then_to_the_fallback(sycl, tiny_model):
    (library,) = keep_library(sycl, "onednn").blas.libraries
    first = Spy("onednn", library, rejects=lambda gemm: gemm.n != 96)
    second = Spy("onemkl", library, rejects=lambda gemm: gemm.n == 301)
    sycl = sycl.with_blas_libraries(first, second)
    assert compute_relative_error(compute_logits(tiny_model[0], sycl)[0], tiny_model[1]) < 2e-3
    assert [{gemm.n for gemm in spy.bound} for spy in (first, second)] == [{96}, {256, 320}]


@pytest.mark.parametrize(
    ("option", "variables", "expected"),
    [
        (None, {}, "onednn"),
        (None, {"GGML_SYCL_DISABLE_DNN": "1"}, "onemkl"),
        (None, {"GGML_SYCL_DISABLE_DNN": "0"}, "onednn"),
        (None, {"SYCLONE_MATMUL": "onemkl"}, "onemkl"),
        (None, {"SYCLONE_MATMUL": "builtin"}, "builtin"),
        ("onednn", {"SYCLONE_MATMUL": "builtin", "GGML_SYCL_DISABLE_DNN": "1"}, "onednn"),
        ("cublas", {}, "onednn"),
    ],
)
def test_library_selection(sycl, monkeypatch, caplog, option, variables, expected):
    library = keep_library(sycl, "onednn").blas_library
    sycl = sycl.with_blas_libraries(Spy("onednn", library), Spy("onemkl", library))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with caplog.at_level(logging.WARNING):
        assert sycl.with_matmul(option).matmul_name == expected
    assert ("has no cublas; using matmul=onednn" in caplog.text) == (option == "cublas")


def test_an_unknown_library_is_rejected(tiny_model):
    with pytest.raises(syclone.InputError, match="unknown matmul 'mkl': use auto, onednn"):
        syclone.load(tiny_model[0], "cpu", matmul="mkl")


@pytest.mark.parametrize(("kind", "bits"), [*INTEGER_WEIGHT_BITS.items(), ("Q4_0", 8)])
def test_integers_and_their_scales_are_the_weights_exactly(sycl, rng, kind, bits):
    matrix, weights = make_random_matrix(sycl, rng, kind, 21, 96)
    data, scales = sycl.alloc(u32, 21 * 3 * bits), sycl.alloc(u16, 21 * 3)
    sycl.run(launch_dequantize(sycl, IntegerWeights(data, scales, 96, 21, bits), 0, matrix, 0, 21))
    quants = sycl.download(data).view(np.int8)
    if bits == 4:
        quants = np.stack([quants << 4 >> 4, quants >> 4], axis=1)
    factors = sycl.download(scales).view(np.float16).reshape(3, 21).T.astype(np.float64)
    np.testing.assert_array_equal(quants.reshape(21, 96) * factors.repeat(32, axis=1), weights)


@pytest.mark.parametrize(
    ("kinds", "bits"), [(("Q4_0",), {4}), (("Q8_0", "Q4_0", "Q5_0", "Q4_0", "Q4_1"), {0, 8})]
)
def test_onednn_multiplies_integer_weights(sycl, tmp_path, kinds, bits):
    """As on a GPU. For a CPU, oneDNN may have only its reference implementation."""
    from syclone.devices.blas.onednn import open_onednn

    library = keep_library(sycl, "onednn") and open_onednn(sycl.runtime.queue)
    library.accepts_reference, spy = True, Spy("onednn", library)
    sycl = replace(sycl, features=(INTEGER_WEIGHTS,)).with_blas_libraries(spy)
    path = write_llama(tmp_path / "m.gguf", kinds, layer_count=1, tie_embeddings=True)
    assert (
        compute_relative_error(compute_logits(path, sycl)[0], compute_llama_logits(path, IDS))
        < 2e-3
    )
    assert bits <= {gemm.bits for gemm in spy.bound}
    run_checks(build_blas_checks(sycl))


@pytest.mark.parametrize(
    "faulty_fields", [{}, {"batch": 2}, {"half_out": True}, {"bits": 4}, {"bits": 8}], ids=str
)
def test_the_probe_detects_a_library_that_fails_only_one_gemm_type(sycl, faulty_fields):
    class Faulty:
        """It computes on the host, as `Gemm` describes."""

        name, half = "faulty", True

        def supports_gemm(self, gemm):
            return True

        def bind_gemm(self, g):
            kind = np.float16 if g.half else np.float32
            a, b = (sycl.download(x) for x in (g.a, g.b))
            if g.bits:
                b, scales = b.view(np.int8), sycl.download(g.scales).view(np.float16)
                b = np.stack([b << 4 >> 4, b >> 4], axis=1) if g.bits == 4 else b
                b = b.ravel() * scales.reshape(-1, g.n).T.repeat(32)
            b = (b if g.bits else b.view(kind)).reshape(g.batch, g.n, g.k)
            out = a.view(kind).reshape(g.batch, g.m, g.k).astype(np.float32) @ b.mT
            out[-1, -1, -1] += any(getattr(g, key) == value for key, value in faulty_fields.items())
            sycl.upload_async(g.out, out.astype(np.float16 if g.half_out else np.float32))
            return lambda: None

    sycl = replace(sycl, features=(INTEGER_WEIGHTS,)).with_blas_libraries(Faulty())
    with pytest.raises(syclone.DeviceError, match="by faulty") if faulty_fields else nullcontext():
        run_checks(build_blas_checks(sycl))


def test_direct_launches_and_library_gemms_stay_in_order(sycl):
    """A library GEMM is a host task on this device, and takes far longer than a launch."""
    size, row = 512, sycl.alloc(f32, 8)
    ones, out = sycl.put(f32, np.ones((size, size), np.float32)), sycl.alloc(f32, size * size)
    enqueue_gemm = sycl.record([Gemm(out, ones, ones, size, size, size, size, False)])
    last = RowBuffer(out.slice(out.size - 8), 8, 8)
    add = sycl.record(
        [materialize_rows.over(1, 8)(None, ResidualAddPrologue(RowBuffer(row, 8, 8), last))]
    )
    clear = sycl.record([materialize_rows.over(1, 8)(last, RowBuffer(sycl.alloc(f32, 8), 8, 8))])
    for _ in range(5):
        enqueue_gemm(), add(), clear(), add()
    assert sycl.download(row).tolist() == [5 * size] * 8


def test_each_onednn_call_and_constant_agrees_with_its_headers(sycl, tmp_path):
    from syclone.devices.blas import onednn
    from syclone.utils.wheels import find_wheel_file

    header, compiler = find_wheel_file("onednn-devel", "dnnl_common.h"), shutil.which("cc")
    if not (header and compiler):
        pytest.skip("this needs onednn-devel and a C compiler")
    library, kinds, calls = onednn.open_onednn(sycl.runtime.queue), {}, set()
    real, create = library._library, library._create_object

    def format_argument(x):
        """An expression of the type that ctypes passes."""
        if isinstance(x, ctypes.Array):
            return "(int64_t*)0" if x._type_ is ctypes.c_int64 else "(dnnl_exec_arg_t*)0"
        return f"(dnnl_{kinds[id(x)]}_t)0" if id(x) in kinds else "1" if type(x) is int else "NULL"

    class Recorder:
        def __getattr__(self, name):
            def call(*args):
                calls.add(f"{name}({', '.join(map(format_argument, args))});")
                return getattr(real, name)(*args)

            return call

    def create_and_track(kind, *args):
        keep_alive.append(create(kind, *args))
        kinds[id(keep_alive[-1])] = kind
        return keep_alive[-1]

    keep_alive = []
    library._library = Recorder()
    library._create_object = create_and_track
    library.accepts_reference = True
    x = [sycl.alloc(u32, 1024) for _ in range(4)]
    library.bind_gemm(Gemm(*x[:3], 2, 8, 32, 8, False, scales=x[3], bits=4))()
    sycl.wait_until_idle()
    calls |= {f"dnnl_{kind}_destroy((dnnl_{kind}_t)0);" for kind in kinds.values()}
    assert len({call.partition("(")[0] for call in calls}) == 18

    assertions = [f"{name} == {value}" for name, value in onednn.CONSTANTS.items()]
    assertions += [f"sizeof(dnnl_exec_arg_t) == {ctypes.sizeof(onednn._Argument)}"]
    assertions += [f"offsetof(dnnl_exec_arg_t, memory) == {onednn._Argument.memory.offset}"]
    lines = ["#include <oneapi/dnnl/dnnl.h>", "#include <oneapi/dnnl/dnnl_sycl.h>"]
    lines += [
        *(f'_Static_assert({assertion}, "");' for assertion in assertions),
        "void calls(void) {",
        *calls,
        "}",
    ]
    (tmp_path / "calls.c").write_text("\n".join(lines))
    options = ["-fsyntax-only", "-Werror", "-I", header.parents[2]]
    subprocess.run([compiler, *options, tmp_path / "calls.c"], check=True)
