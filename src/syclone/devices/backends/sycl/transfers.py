"""Asynchronous copies between the host and a SYCL device.

They are staged in USM host memory. From release 26.01, Intel's driver for Xe2 waits inside the
enqueue call for a copy into ordinary memory, so the host could not queue the next step meanwhile.
"""

import functools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from syclone.devices.arguments import get_address
from syclone.devices.oneapi.loader import SyclContext, check_event, import_dpctl, load_dpctl_library
from syclone.errors import DeviceError
from syclone.lang import Buffer
from syclone.utils.math import next_power_of_two

_MAX_STAGED_DOWNLOAD_BYTES, _MAX_STAGED_UPLOAD_BYTES = 64 << 20, 1 << 20
"""Larger copies use ordinary memory, as staging buffers stay allocated for reuse."""
_MIN_STAGING_BYTES = 4096
_MAX_PENDING_UPLOADS, _MAX_PENDING_UPLOAD_BYTES = 64, 64 << 20
"""The host waits when more than this is in flight."""

type _Bytes = NDArray[np.uint8]


class _Copy:
    """A queued copy. It keeps its host memory alive, and out of the pool, until it completes."""

    def __init__(self, context: SyclContext, event: int, host: _Bytes, pool: list[_Bytes]) -> None:
        self.host, self._succeeded = host, False
        weakref.finalize(self, pool.append, host)  # Finalizers run in reverse order.
        self._finish = weakref.finalize(self, context.finish_event, event)

    def wait_for_completion(self) -> None:
        self._succeeded = self._succeeded or bool(self._finish())
        if not self._succeeded:
            raise DeviceError("the SYCL device failed to finish its work")


class Transfers:
    """The uploads and downloads of one in-order dpctl queue."""

    def __init__(self, context: SyclContext, queue: Any) -> None:
        self._context, self._queue = context, queue
        self._pools: defaultdict[int, list[_Bytes]] = defaultdict(list)
        """Idle staging buffers, by size."""
        self._uploads: deque[_Copy] = deque()

    def upload_async(self, buffer: Buffer[Any], array: NDArray[Any]) -> None:
        """Queue a copy of the contiguous `array`, as it is now, to the start of `buffer`."""
        host, pool = self._acquire_host_memory(array.nbytes, _MAX_STAGED_UPLOAD_BYTES)
        host[: array.nbytes] = array.reshape(-1).view(np.uint8)
        event = self._enqueue_copy(get_address(buffer), host.ctypes.data, array.nbytes)
        self._uploads.append(_Copy(self._context, event, host, pool))
        while (
            len(self._uploads) > _MAX_PENDING_UPLOADS
            or sum(upload.host.nbytes for upload in self._uploads) > _MAX_PENDING_UPLOAD_BYTES
        ):
            self._uploads.popleft().wait_for_completion()

    def download_async(self, buffer: Buffer[Any]) -> Callable[[], NDArray[Any]]:
        """Queue a copy of `buffer` to the host. The result waits for it, and returns the array."""
        nbytes, dtype = buffer.nbytes, buffer.dtype.numpy
        host, pool = self._acquire_host_memory(nbytes, _MAX_STAGED_DOWNLOAD_BYTES)
        event = self._enqueue_copy(host.ctypes.data, get_address(buffer), nbytes)
        download = _Copy(self._context, event, host, pool)

        @functools.cache
        def get_result() -> NDArray[Any]:
            download.wait_for_completion()
            return (host if host.flags.owndata else host[:nbytes].copy()).view(dtype)

        return get_result

    def _acquire_host_memory(self, nbytes: int, max_staged: int) -> tuple[_Bytes, list[_Bytes]]:
        """Return at least `nbytes` of host memory, and the pool that takes it back."""
        if nbytes > max_staged:
            return np.empty(nbytes, np.uint8), []
        size = max(_MIN_STAGING_BYTES, next_power_of_two(nbytes))
        if pool := self._pools[size]:
            return pool.pop(), pool
        try:
            memory = import_dpctl().memory.MemoryUSMHost(size, queue=self._queue)
        except import_dpctl().memory.USMAllocationError as error:
            raise DeviceError(f"cannot allocate {size:,} bytes of USM host memory") from error
        return np.frombuffer(memory, np.uint8), pool

    def _enqueue_copy(self, destination: int, source: int, nbytes: int) -> int:
        queue = self._queue.addressof_ref()
        return check_event(
            load_dpctl_library().DPCTLQueue_Memcpy(queue, destination, source, nbytes)
        )
