"""Launch SYCL kernels on the OpenCL queue that underlies a SYCL queue.

SYCL sets every argument and creates an event at each launch. Here each launch has its own OpenCL
kernel, whose arguments are set once. SYCL does not track these launches, so it cannot order them
against the host tasks that a matmul library may queue.
"""

import ctypes
import functools
import weakref
from ctypes import byref, c_size_t, c_uint, c_void_p
from typing import Any

from syclone.devices.arguments import to_c_value
from syclone.devices.compilers.opencl import LoadedKernel
from syclone.devices.oneapi.opencl import (
    check_status,
    create_object,
    get_extension_function,
    get_native_handle,
    load_opencl,
)
from syclone.devices.runtime import Call
from syclone.lang import Buffer, Launch


class DirectQueue:
    """Nothing is resolved before the first launch, so that a device can run without this path."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self.is_active = False
        """Whether the most recently enqueued graph used this queue."""

    def wait_until_idle(self) -> None:
        if self.is_active:
            load_opencl().clFinish(self._native_queue)

    def bind_kernel(self, launch: Launch, kernel: LoadedKernel) -> Call:
        opencl = load_opencl()
        # Not clCloneKernel: it would copy the last launch's arguments, which may have been freed.
        cl_kernel = create_object(opencl.clCreateKernel, kernel.program, kernel.entry_point)
        for index, argument in enumerate(launch.arguments):
            value = to_c_value(argument)
            if isinstance(argument, Buffer):
                check_status(self._set_pointer(cl_kernel, index, value))
            else:
                size = c_size_t(ctypes.sizeof(value))
                check_status(opencl.clSetKernelArg(cl_kernel, index, size, byref(value)))
        x, y, z = launch.groups
        sizes = (c_size_t * 3)(x * launch.threads, y, z), (c_size_t * 3)(launch.threads, 1, 1)
        enqueue = functools.partial(
            opencl.clEnqueueNDRangeKernel,
            self._native_queue,
            cl_kernel,
            3,
            None,
            *sizes,
            0,
            None,
            None,
        )

        def enqueue_kernel() -> None:
            check_status(enqueue())

        weakref.finalize(enqueue_kernel, opencl.clReleaseKernel, cl_kernel).atexit = False
        return enqueue_kernel

    @functools.cached_property
    def _native_queue(self) -> c_void_p:
        native = get_native_handle("queue", self._queue)
        weakref.finalize(self, load_opencl().clReleaseCommandQueue, native).atexit = False
        return native

    @functools.cached_property
    def _set_pointer(self) -> Any:
        name = "clSetKernelArgMemPointerINTEL"
        return get_extension_function(self._queue.sycl_device, name, c_void_p, c_uint, c_void_p)
