"""The registry of backends. A backend's module and driver are imported on first use."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field

from syclone.devices.backends import targets
from syclone.devices.compilers.offline import CLANG, NVRTC, OCLOC, Toolchain
from syclone.devices.device import INTEGER_WEIGHTS, Device
from syclone.devices.info import DeviceInfo
from syclone.devices.tuning import Tuning, store
from syclone.lang import Target


@dataclass(frozen=True)
class OfflineSupport:
    """What compiling for a backend's GPUs requires when none is present."""

    select_target: Callable[[str, Tuning], Target]
    """Takes the compiler's name for the GPU, and the GPU's tuning."""
    toolchain: Toolchain
    blas_name: str
    """The BLAS library that a real device would prefer."""
    features: tuple[str, ...] = ()
    """The features of a real device that affect which kernels a model uses."""


@dataclass(frozen=True)
class Backend:
    """A compute API, such as CUDA. Its `repr` is part of the key of cached probe results."""

    name: str
    """Also the name of the package extra that it requires."""
    module: str
    """The module that defines `list_devices` and `create_device`."""
    vendors: tuple[str, ...] = ()
    """The vendors of the GPUs that it supports."""
    driver: str = ""
    """The driver that the user must install, for error messages."""
    selector_variables: tuple[str, ...] = ()
    """Environment variables that hide devices."""
    variable_prefixes: tuple[str, ...] = ()
    """Prefixes of other environment variables that affect its runtime."""
    driver_files: tuple[str, ...] = ()
    """Glob patterns for files that change when its driver is updated."""
    runtime_libraries: tuple[str, ...] = ()
    """Glob patterns for shared libraries that another installation can shadow."""
    is_fallback: bool = False
    """Whether `auto` uses it only for a GPU that the vendor's native backend cannot use."""
    offline: OfflineSupport | None = field(default=None, repr=False)

    def list_devices(self) -> list[DeviceInfo]:
        """Return the devices in order of preference. This runs driver code."""
        infos: list[DeviceInfo] = importlib.import_module(self.module).list_devices()
        return infos

    def open_device(self, info: DeviceInfo, threads: int | None = None) -> Device:
        """Open a device with its stored tuning, without probing it. `threads` is for `cpu`."""
        create = importlib.import_module(self.module).create_device
        device: Device = create(info) if self.vendors else create(info, threads=threads)
        return device.with_tuning(store.load_tuning(device.info, device.default_tuning))


_TABLE = (
    Backend(
        "cuda",
        "syclone.devices.backends.cuda",
        vendors=("NVIDIA",),
        driver="NVIDIA's driver, version 580 or later",
        selector_variables=("CUDA_VISIBLE_DEVICES",),
        variable_prefixes=("CUDA_", "CUBLAS_", "NVIDIA_"),
        driver_files=("/etc/ld.so.cache", "/usr/lib/wsl/lib/libcuda.so*"),
        runtime_libraries=("libcuda.so*", "libnvrtc.so.13*", "libcublas*.so.13*"),
        offline=OfflineSupport(targets.select_cuda_target, NVRTC, "cublas"),
    ),
    Backend(
        "hip",
        "syclone.devices.backends.hip",
        vendors=("AMD",),
        driver="AMD's ROCm, version 7 or later, on Linux (elsewhere, use the vulkan backend)",
        selector_variables=("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
        variable_prefixes=("HIP_", "HSA_", "ROCM_", "ROCBLAS_", "AMD_", "GPU_"),
        driver_files=("/etc/ld.so.cache", "/opt/rocm/lib/libamdhip64.so*"),
        offline=OfflineSupport(targets.select_hip_target, CLANG, "hipblas"),
    ),
    Backend(
        "sycl",
        "syclone.devices.backends.sycl.runtime",
        vendors=("Intel",),
        driver="Intel's current graphics driver, with OpenCL (intel-opencl-icd on Linux)",
        selector_variables=("ONEAPI_DEVICE_SELECTOR", "SYCL_DEVICE_ALLOWLIST", "ZE_AFFINITY_MASK"),
        variable_prefixes=(
            "SYCL_",
            "ONEAPI_",
            "UR_",
            "ZE_",
            "OCL_",
            "CL_",
            "IGC_",
            "NEO",
            "ONEDNN_",
        ),
        driver_files=("/etc/ld.so.cache", "/etc/OpenCL/vendors/*", "/usr/lib/*/intel-opencl/*"),
        runtime_libraries=("libsycl.so*", "libur_*.so*", "libumf.so*", "sycl?.dll", "ur_*.dll"),
        offline=OfflineSupport(targets.select_sycl_target, OCLOC, "onednn", (INTEGER_WEIGHTS,)),
    ),
    Backend(
        "vulkan",
        "syclone.devices.backends.vulkan.runtime",
        vendors=("NVIDIA", "Intel", "AMD", "Apple"),
        driver="the GPU's current driver, with Vulkan (libvulkan1, and mesa-vulkan-drivers for "
        "Intel and AMD, on Linux)",
        selector_variables=("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_LOADER_DRIVERS_SELECT"),
        variable_prefixes=("VK_", "WGPU_", "MESA_", "DRI_PRIME", "RADV_", "ANV_", "LP_"),
        driver_files=("/etc/ld.so.cache", "/etc/vulkan/icd.d/*", "/usr/share/vulkan/icd.d/*"),
        is_fallback=True,
    ),
    Backend("cpu", "syclone.devices.backends.cpu.runtime"),
)
BACKENDS = {backend.name: backend for backend in _TABLE}
"""In the order of preference."""
