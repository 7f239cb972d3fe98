"""A condition variable without a mutex, which `KeyboardInterrupt` cannot leave locked.

`threading.Condition` is written in Python, so an asynchronous exception can separate an acquire
from its release. Here each operation on shared state is a single call of a C function.
"""

from collections.abc import Callable
from queue import Empty, SimpleQueue


class Notifier:
    def __init__(self) -> None:
        self._waiters: set[SimpleQueue[None]] = set()

    def wait_if(self, should_wait: Callable[[], bool], timeout: float | None) -> None:
        """If `should_wait()`, block until `notify_all` or for `timeout` seconds.

        A notification that follows the evaluation of `should_wait` is never lost.
        """
        waiter: SimpleQueue[None] = SimpleQueue()
        try:
            self._waiters.add(waiter)
            if should_wait():
                waiter.get(timeout=timeout)
        except Empty:
            pass
        finally:
            self._waiters.discard(waiter)

    def notify_all(self) -> None:
        for waiter in self._waiters.copy():
            waiter.put(None)
