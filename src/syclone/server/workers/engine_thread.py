"""The thread that steps a model, and its synchronization with the event loop."""

import asyncio
import logging
import threading
from collections.abc import Collection, Iterable
from concurrent.futures import Future

from syclone.api.model import Model
from syclone.api.request_handle import RequestHandle
from syclone.engine.request import group_requests
from syclone.errors import Error
from syclone.server.errors import APIError

_IDLE_TIMEOUT_SECONDS = 1.0
"""A request that is dropped without `notify_engine` releases its KV pages within this time."""
_log = logging.getLogger(__name__)


class EngineThread:
    """Tokens pass through each sequence's own queue, so a step wakes the event loop only once.

    A sequence whose client stops reading is paused, and can be preempted by others.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._stop_error: APIError | None = None
        """Set when the thread stops; all requests then fail with it."""
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiters: dict[asyncio.Future[None], Collection[RequestHandle]] = {}
        self._submissions: set[asyncio.Future[None]] = set()
        self._wakeup_scheduled = False
        self._work_available = threading.Event()
        self._thread = threading.Thread(target=self._run_steps, name="engine", daemon=True)
        self._thread.start()

    async def submit_group[H: RequestHandle](self, submissions: Iterable[H]) -> list[H]:
        """Return the handles of `submissions`, a lazy iterable whose requests form one group.

        It renders templates, tokenizes and compiles grammars, so it runs in its own daemon thread:
        in a pool, it could queue behind slow requests and delay the exit of the process. On an
        error, a cancellation or `close`, iteration stops and the submitted requests are aborted.
        """
        handles: list[H] = []
        thread_future, is_abandoned = Future[None](), threading.Event()

        def collect_handles() -> None:
            try:
                with group_requests():
                    for handle in submissions:
                        handles.append(handle)
                        if is_abandoned.is_set():
                            handle.close()
                            break
            except BaseException as error:
                thread_future.set_exception(error)
            else:
                thread_future.set_result(None)

        self.check_health()
        thread_future.set_running_or_notify_cancel()
        future = asyncio.wrap_future(thread_future)
        self._submissions.add(future)
        try:
            threading.Thread(target=collect_handles, name="submit", daemon=True).start()
            await future
        except BaseException:
            is_abandoned.set()
            for handle in handles:
                handle.close()
            raise
        finally:
            self._submissions.remove(future)
            self.check_health()
        return handles

    async def wait_for_any(self, handles: Collection[RequestHandle]) -> None:
        """Return when one of `handles` is ready. Raise `APIError` if the engine has stopped."""
        self._loop = asyncio.get_running_loop()
        self.notify_engine()
        if self._can_resume(handles):
            await asyncio.sleep(0)
        else:
            future = self._loop.create_future()
            self._waiters[future] = handles
            try:
                await future
            finally:
                del self._waiters[future]
        self.check_health()

    def check_health(self) -> None:
        if self._stop_error:
            raise APIError(*self._stop_error.args)
        if self._model.failure:  # A request can observe the failure before this thread does.
            raise APIError(503, self._model.failure, "device_error")

    def notify_engine(self) -> None:
        """Signal that a request was submitted or aborted, or that its output was read."""
        if not self._work_available.is_set():
            self._work_available.set()

    async def close(self, reason: str) -> None:
        """Fail all requests with the message `reason`, and free the model's device memory."""
        self._stop_error = APIError(503, reason, "unavailable")
        self.notify_engine()
        self._wake_waiters()
        for future in self._submissions:
            future.cancel()  # `submit_group` then raises `_stop_error`.
        await asyncio.to_thread(self._thread.join)
        self._model.close()

    def _run_steps(self) -> None:
        while not self._stop_error:
            self._work_available.clear()
            try:
                made_progress = self._model.run_step()
            except Exception as error:
                _log.error(
                    "the model has stopped: %s", error, exc_info=not isinstance(error, Error)
                )
                reason = self._model.failure or "the model has stopped; see the server log"
                self._stop_error = APIError(503, reason, "device_error")
            if self._loop and not self._wakeup_scheduled:
                self._wakeup_scheduled = True
                self._loop.call_soon_threadsafe(self._wake_waiters)
            if not self._stop_error and not made_progress:
                self._work_available.wait(_IDLE_TIMEOUT_SECONDS)

    def _wake_waiters(self) -> None:
        self._wakeup_scheduled = False
        for future, handles in self._waiters.items():
            if not future.done() and self._can_resume(handles):
                future.set_result(None)

    def _can_resume(self, handles: Collection[RequestHandle]) -> bool:
        return self._stop_error is not None or any(handle.is_ready for handle in handles)
