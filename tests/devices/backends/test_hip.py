"""The `hip` backend on a fake ROCm runtime, which runs kernels as CPU code.

Each call first goes to AMD's bindings, which are generated from ROCm's headers and reject a wrong
argument count, type or constant. The fake then receives the arguments by their header names.
"""

import contextlib
import ctypes
import gc
import inspect
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.numpy_reference import compute_llama_logits, compute_relative_error
from support.tiny_models import write_llama

import syclone
from syclone.devices import Gemm
from syclone.devices.backends.compile_only import create_compile_only_device, get_collected_launches
from syclone.devices.compilers import llvm_jit
from syclone.devices.compilers.compiler import PerKernelCompiler
from syclone.devices.tuning import presets
from syclone.lang import u32
from syclone.lang.codegen.llvm.writer import make_llvm_target, write_llvm
from syclone.tools.export_kernels import collect_kernels

hip = pytest.importorskip("rocm.bindings.hip", reason="the hip extra is not installed")
hipblas = pytest.importorskip("rocm.bindings.hipblas", reason="the hip extra is not installed")

LANES = 8
PARAMETER_COUNTS = {}
PROPERTIES = {
    "name": "AMD Instinct MI210",
    "gcnArchName": "gfx90a:sramecc+:xnack-",
    "multiProcessorCount": 3,
    "totalGlobalMem": 1 << 34,
    "sharedMemPerBlock": 1 << 16,
    "maxThreadsPerBlock": 1024,
    "warpSize": 64,
    "integrated": 0,
}


def has_rocm():
    with contextlib.suppress(RuntimeError):
        return bool(hip.hipGetDeviceCount())
    return False


def view_memory(pointer, dtype, count):
    size = count * np.dtype(dtype).itemsize
    address = getattr(pointer, "value", pointer)
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype)


class FakeHipRuntime:
    """Work runs only when the host synchronizes, so a missing wait gives wrong results."""

    def __init__(self):
        self.properties, self.objects, self.queued = dict(PROPERTIES), {}, []
        self.captured, self.blas_stream, self.pinned = {}, None, set()

    def register_object(self, value):
        key = value.ctypes.data if isinstance(value, np.ndarray) else id(value)
        self.objects[key] = value
        return key

    def run_queued_work(self, **_):
        while self.queued:
            self.queued.pop(0)()

    def destroy_object(self, **handle):
        self.run_queued_work()
        self.objects.pop(*handle.values())

    hipFree = hipHostFree = hipStreamDestroy = hipEventDestroy = destroy_object
    hipGraphDestroy = hipGraphExecDestroy = hipblasDestroy = destroy_object
    hipStreamSynchronize = hipEventSynchronize = run_queued_work

    def create_object(self, flags=None):
        return self.register_object([])

    hipStreamCreateWithFlags = hipEventCreateWithFlags = hipblasCreate = create_object

    def hipGetDeviceCount(self):
        return 1

    def hipGetDeviceProperties(self, deviceId):
        assert all(hasattr(hip.hipDeviceProp_t, name) for name in self.properties)
        return SimpleNamespace(**self.properties)

    def hipRuntimeGetVersion(self):
        return 70000000

    def hipGetDevice(self):
        return 0

    def hipSetDevice(self, deviceId):
        assert deviceId == 0

    def hipMemGetInfo(self):
        return 1 << 33, 1 << 34

    def hipMalloc(self, size):
        memory = np.full(size + 256, 0xFF, np.uint8)
        return self.register_object(memory[-memory.ctypes.data % 256 :])

    def hipHostMalloc(self, size, flags):
        self.pinned.add(pointer := self.hipMalloc(size))
        return pointer

    def hipMemsetD8Async(self, dest, value, count, stream):
        self.queued.append(lambda: ctypes.memset(dest, value, count))

    def hipMemcpyHtoDAsync(self, dst, src, sizeBytes, stream):
        self.queued.append(lambda: ctypes.memmove(dst, src, sizeBytes))
        if not {dst, src} & self.pinned:
            self.run_queued_work()

    hipMemcpyDtoHAsync = hipMemcpyHtoDAsync

    def hipEventRecord(self, event, stream):
        assert event in self.objects and stream in self.objects

    def hipModuleLoadData(self, image):
        return self.register_object(image)

    def hipModuleGetFunction(self, module, kname):
        image = self.objects.pop(module)
        entry = llvm_jit.load_object(image[1:], kname.decode())[0]
        PARAMETER_COUNTS[entry] = image[0]
        return entry

    def hipModuleLaunchKernel(self, f, gridDimX, gridDimY, gridDimZ, stream, kernelParams, **rest):
        sizes = {"blockDimX": LANES, "blockDimY": 1, "blockDimZ": 1, "sharedMemBytes": 0}
        assert rest == sizes | {"extra": 0}
        count, grid = PARAMETER_COUNTS[f], [gridDimX, gridDimY, gridDimZ]
        values = [
            view_memory(int(pointer), np.uint64, 1)[0]
            for pointer in view_memory(kernelParams, np.uint64, count)
        ]
        table, local = np.array([*grid, *values], np.uint64), np.zeros(1 << 16, np.uint64)
        run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_int] * 2)(f)
        groups = int(np.prod(grid))
        self.captured[stream].append(lambda: run(table.ctypes.data, local.ctypes.data, 0, groups))

    def hipStreamBeginCapture(self, stream, mode):
        self.captured[stream] = []

    def hipStreamEndCapture(self, stream):
        return self.register_object(self.captured.pop(stream))

    def hipGraphInstantiateWithFlags(self, graph, flags):
        return self.register_object(list(self.objects[graph]))

    def hipGraphLaunch(self, graphExec, stream):
        self.queued += self.objects[graphExec]

    def hipblasSetStream(self, handle, streamId):
        self.blas_stream = streamId

    def hipblasSetWorkspace(self, handle, workspace, workspaceSizeInBytes):
        assert len(self.objects[workspace]) >= workspaceSizeInBytes

    def hipblasGemmEx(self, m, n, k, alpha, beta, batchCount=1, **x):
        assert x["computeType"].name == "HIPBLAS_COMPUTE_32F"
        assert [view_memory(factor, np.float32, 1)[0] for factor in (alpha, beta)] == [1, 0]

        def view_matrices(name, rows, columns):
            """BLAS convention: column-major, and optionally transposed."""
            dtype = {"HIP_R_16F": np.float16, "HIP_R_32F": np.float32}[
                x[f"{name.lower()}Type"].name
            ]
            steps = [x.get(f"stride{name}", 0), 1, x[f"ld{name.lower()}"]]
            if x.get(f"trans{name}") == hipblas.hipblasOperation_t.HIPBLAS_OP_T:
                steps[1:] = steps[:0:-1]
            first = view_memory(x[name], dtype, 1)
            strides = np.array(steps) * first.itemsize
            return np.lib.stride_tricks.as_strided(first, (batchCount, rows, columns), strides)

        a, b, c = view_matrices("A", m, k), view_matrices("B", k, n), view_matrices("C", m, n)
        self.captured[self.blas_stream].append(lambda: np.copyto(c, np.float32(a) @ np.float32(b)))

    hipblasGemmStridedBatchedEx = hipblasGemmEx


@pytest.fixture
def runtime(monkeypatch):
    if has_rocm():
        pytest.skip("ROCm is installed, and must not be given the fake runtime's pointers")
    fake = FakeHipRuntime()

    def wrap_binding(name, real, success):
        def function(*args):
            named = inspect.signature(real).bind(*args).arguments
            with pytest.raises(RuntimeError, match="dlopen"):
                real(*args)
            result = getattr(fake, name)(**named)
            return success, *([] if result is None else result if "MemGet" in name else [result])

        return function

    for name in (name for name in dir(FakeHipRuntime) if name.startswith("hip")):
        module, success = hip, hip.hipError_t.hipSuccess
        if name.startswith("hipblas"):
            module, success = hipblas, hipblas.hipblasStatus_t.HIPBLAS_STATUS_SUCCESS
        monkeypatch.setattr(module, name, wrap_binding(name, getattr(module, name), success))
    yield fake
    gc.collect()


def compile_for_cpu(function):
    code = llvm_jit.compile_object(write_llvm(function), function.target.arch)
    return bytes([len(function.params)]) + code


def open_hip(run_on_cpu=True):
    from syclone.devices.backends.hip import create_device, list_devices

    device = create_device(*list_devices())
    if not run_on_cpu:
        return device
    compiler = PerKernelCompiler(device.info.driver, compile_for_cpu)
    return replace(
        device,
        target=make_llvm_target(*llvm_jit.get_host_target(), LANES),
        tuning=presets.create_cpu_tuning(LANES),
        program_loader=replace(device.program_loader, compiler=compiler),
    )


@pytest.mark.parametrize(
    ("name", "lanes", "expected"),
    [
        ("gfx90a:sramecc+:xnack-", 64, presets.CDNA),
        ("gfx1100", 32, presets.RDNA3),
        ("gfx1100", 64, presets.AMD_64),
        ("gfx1030", 32, presets.AMD_32),
        ("gfx1310", 32, presets.AMD_32),
    ],
)
def test_the_wavefront_is_read_from_the_device(runtime, name, lanes, expected):
    runtime.properties |= {"gcnArchName": name, "warpSize": lanes}
    device = open_hip(run_on_cpu=False)
    assert device.target.arch == name.partition(":")[0] and device.target.subgroup == lanes
    assert device.tuning == expected


def test_a_model_runs_through_graphs_and_hipblas_and_frees_everything(runtime, tmp_path):
    path = write_llama(tmp_path / "m.gguf", ("Q4_0",), layer_count=1, tie_embeddings=True)
    ids = list(range(100, 180))
    with syclone.load(path, open_hip(), 128, batch_size=64) as model:
        assert model.shares[0].matmul == "hipblas"
        for batch_size, tolerance in ((64, 3e-3), (1, 3e-2)):
            actual = model.logits(ids, batch_size=batch_size)
            assert compute_relative_error(actual, compute_llama_logits(path, ids)) < tolerance
    del model
    gc.collect()
    assert not runtime.objects


def test_staged_uploads_are_not_overwritten_while_they_wait(runtime):
    device = open_hip()
    buffer = device.alloc(u32, 200)
    for i in range(200):
        device.upload_async(buffer.slice(i), np.uint32([i]))
    assert device.download(buffer).tolist() == list(range(200))


def test_batched_fp16_gemm(runtime, rng):
    device = open_hip()
    a, b = (rng.integers(-9, 10, (3, rows, 24)).astype(np.float16) for rows in (5, 7))
    out = device.alloc(u32, 3 * 5 * 5)
    device.run(Gemm(out, device.put(u32, a), device.put(u32, b), 5, 7, 24, 10, True, True, 3))
    actual = device.download(out).view(np.float16).reshape(3, 5, 10)
    np.testing.assert_array_equal(actual[..., :7], a @ b.transpose(0, 2, 1))


def test_a_failure_names_its_call(runtime, monkeypatch):
    def hipMalloc(size):
        return hip.hipError_t.hipErrorOutOfMemory, None

    device = open_hip()
    monkeypatch.setattr(hip, "hipMalloc", hipMalloc)
    with pytest.raises(syclone.DeviceError, match=r"HIP failed with hipError\w+ in hipMalloc"):
        device.alloc(u32, 8)


@pytest.mark.parametrize("target", ["gfx90a", "gfx1100"])
def test_hiprtc_compiles_a_model(tmp_path, target):
    if not has_rocm():
        pytest.skip("hipRTC comes with ROCm, which is not installed")
    from syclone.devices.compilers.hiprtc import compile_code_object

    device = create_compile_only_device(target)
    collect_kernels(write_llama(tmp_path / "m.gguf", ("Q4_0",), layer_count=1), device)
    for launch in {
        launch.kernel: launch for launch in get_collected_launches(device).values()
    }.values():
        function = device.translate_launch(launch)
        assert compile_code_object(function).startswith(b"\x7fELF")
    function.name = "no name"
    with pytest.raises(syclone.DeviceError, match=r"(?s)hipRTC cannot compile no name: .*error"):
        compile_code_object(function)
