"""An in-order queue of native steps, and the thread pool that executes it.

Workers stay in native code, without the GIL, while there is work. They return to Python only to
sleep and to notify waiters, which is portable to every OS. They take no lock, because Ctrl-C can
interrupt the main thread while it holds one.
"""

import atexit
import ctypes
import functools
import os
import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from syclone.devices import kernel_cache
from syclone.devices.backends.cpu import worker as native
from syclone.devices.backends.cpu.notifier import Notifier
from syclone.devices.compilers import llvm_jit
from syclone.devices.host import HostMemory
from syclone.errors import DeviceError

LOCAL_MEMORY = 1 << 20
"""Bytes of local memory per thread, for the work-group that it runs."""
_SPIN_LIMIT = 20_000
"""Polls for a task before a worker sleeps: a few tenths of a millisecond."""
_TASKS_PER_THREAD = 8
_BACKOFF_SECONDS = 1e-4
"""Sleep time while another worker is slow to finish a step."""
_POLL_SECONDS = 0.1
"""Interval between checks for Ctrl-C, which does not interrupt a wait on Windows."""

Steps = NDArray[np.int64]


class ThreadPool:
    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        run_tasks, publish_steps, get_progress, self._copy_memory = llvm_jit.load_object(
            _get_worker_code(), "run_tasks", "publish_steps", "get_progress", "copy_memory"
        )
        pointer, word = ctypes.c_void_p, ctypes.c_int64
        self._run_tasks = ctypes.CFUNCTYPE(ctypes.c_int32, pointer, pointer, ctypes.c_int32)(
            run_tasks
        )
        self._publish_steps = ctypes.PYFUNCTYPE(None, pointer, word)(publish_steps)
        self._get_progress = ctypes.PYFUNCTYPE(word, pointer)(get_progress)
        self._memory = HostMemory(8 * (native.STEPS + native.RING_SIZE * len(native.STEP_FIELDS)))
        self._state = self._memory.bytes.view(np.int64)
        self._ring = self._state[native.STEPS :].reshape(native.RING_SIZE, -1)
        self._state[native.CURSOR] = native.CLOSED
        self._keep_alive: dict[int, object] = {}  # by fence
        self._reset_threads()
        atexit.register(self._stop_workers)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._prepare_fork,
                after_in_parent=self._resume_after_fork,
                after_in_child=self._reset_threads,
            )

    @property
    def queued_count(self) -> int:
        return int(self._state[native.QUEUED])

    @property
    def is_idle(self) -> bool:
        return self._get_completed_count() == self.queued_count

    def encode_steps(self, calls: Sequence[tuple[int, int, int]]) -> Steps:
        """Encode (kernel address, argument address, group count) triples for `submit_steps`."""
        max_tasks = self.thread_count * _TASKS_PER_THREAD
        rows = [(*call, min(call[2], max_tasks), native.IDLE) for call in calls if call[2]]
        return np.array(rows, np.int64).reshape(-1, len(native.STEP_FIELDS))

    def submit_copy(
        self, destination: int, source: int, nbytes: int, keep_alive: object, signal: bool = False
    ) -> int:
        """Like `submit_steps`, for a copy. With `signal`, its completion wakes `wait_for`."""
        memmove = ctypes.cast(ctypes.memmove, ctypes.c_void_p).value
        table = np.array([memmove, destination, source, nbytes], np.uint64)
        steps = self.encode_steps([(self._copy_memory, table.ctypes.data, 1)])
        steps[:, native.SIGNAL] = native.SIGNALLED if signal else native.IDLE
        return self.submit_steps(steps, (table, keep_alive))

    def submit_steps(self, steps: Steps, keep_alive: object) -> int:
        """Enqueue `steps`, and hold `keep_alive` until they finish. Return a `wait_for` fence."""
        # A `with` statement leaks its lock if Ctrl-C arrives just as `__enter__` returns.
        try:
            self._submit_lock.acquire()
            self._start_workers()
            for start in range(0, len(steps), native.RING_SIZE):
                chunk = steps[start : start + native.RING_SIZE]
                end = self.queued_count + len(chunk)
                self.wait_for(end - native.RING_SIZE)
                self._keep_alive[end] = keep_alive
                self._ring[np.arange(self.queued_count, end) % native.RING_SIZE] = chunk
                self._publish_steps(self._memory.address, end)
                self._work_available.notify_all()
            return self.queued_count
        finally:
            try:  # noqa: SIM105  (a call before `release` could be interrupted)
                self._submit_lock.release()
            except RuntimeError:  # `acquire` was interrupted
                pass

    def wait_for(self, fence: int) -> None:
        def is_pending() -> bool:
            return self._get_completed_count() < fence

        while is_pending():
            if self._state[native.STOP]:
                raise DeviceError("the cpu backend has stopped, as the interpreter is exiting")
            self._work_available.notify_all()  # Ctrl-C may have interrupted `submit_steps`.
            self._progress_made.wait_if(is_pending, _POLL_SECONDS)
        self._release_completed()

    def wait_until_idle(self) -> None:
        self.wait_for(self.queued_count)

    def _get_completed_count(self) -> int:
        return int(self._get_progress(self._memory.address))

    def _release_completed(self) -> None:
        completed_count = self._get_completed_count()
        for fence in self._keep_alive.copy():
            if fence > completed_count:
                break
            self._keep_alive.pop(fence, None)

    def _start_workers(self) -> None:
        while self._started_count < self.thread_count:
            threading.Thread(target=self._run_worker, name="syclone-cpu", daemon=True).start()
            self._started_count += 1

    def _run_worker(self) -> None:
        self._workers.append(threading.current_thread())
        local = HostMemory(LOCAL_MEMORY)
        while not self._state[native.STOP]:
            outcome = self._run_tasks(self._memory.address, local.address, _SPIN_LIMIT)
            # Read first, so that a worker sleeps only after reporting and releasing every step.
            was_idle = self.is_idle
            self._progress_made.notify_all()
            if outcome != native.IDLE:
                continue
            self._release_completed()
            if was_idle:
                self._work_available.wait_if(self._should_sleep, None)
            else:
                self._work_available.wait_if(lambda: not self.is_idle, _BACKOFF_SECONDS)

    def _should_sleep(self) -> bool:
        return self.is_idle and not self._state[native.STOP]

    def _stop_workers(self) -> None:
        """Let each worker finish its task before the interpreter frees the memory that it uses."""
        self._state[native.STOP] = 1
        self._work_available.notify_all()
        for worker in self._workers:
            worker.join()

    def _prepare_fork(self) -> None:
        """Drain the queue and block other threads' steps, as the child inherits no workers."""
        self._submit_lock.acquire()
        self.wait_until_idle()

    def _resume_after_fork(self) -> None:
        self._submit_lock.release()

    def _reset_threads(self) -> None:
        self._workers: list[threading.Thread] = []
        self._started_count = 0
        self._submit_lock = threading.RLock()  # Only its owner can release it.
        self._work_available, self._progress_made = Notifier(), Notifier()


def _get_worker_code() -> bytes:
    triple = llvm_jit.get_host_target()[0]
    key = f"worker {triple} {llvm_jit.get_version()}"
    if not (code := kernel_cache.read_entry("kernels", key)):
        code = llvm_jit.compile_object(
            native.generate_worker_source("x86" in triple), f"{triple} generic"
        )
        kernel_cache.write_entry("kernels", key, code)
    return code


@functools.cache
def get_shared_pool(thread_count: int) -> ThreadPool:
    """Devices with the same `thread_count` share a pool, which lives until the process exits."""
    return ThreadPool(thread_count)
