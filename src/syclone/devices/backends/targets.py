"""Code generation targets of the GPU backends. These need no driver."""

from syclone.devices.tuning import Tuning
from syclone.lang import Target
from syclone.lang.codegen.c.cuda import make_cuda_target
from syclone.lang.codegen.c.hip import make_hip_target
from syclone.lang.codegen.c.opencl import make_opencl_target


def select_cuda_target(architecture: str, tuning: Tuning) -> Target:
    return make_cuda_target(int(architecture.removeprefix("sm_")))


def select_hip_target(architecture: str, tuning: Tuning) -> Target:
    return make_hip_target(architecture, tuning.subgroup)


def select_sycl_target(architecture: str, tuning: Tuning) -> Target:
    has_dpas = architecture != "cpu" and tuning.mma_intrinsic == "dpas"
    return make_opencl_target(architecture, tuning.subgroup, has_dpas)
