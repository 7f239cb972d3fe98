"""Copies from global to local memory, which are asynchronous on targets that support it."""

from syclone.lang.frontend.buffer import Buffer
from syclone.lang.frontend.dtypes import i32, u32
from syclone.lang.intrinsics.core import is_native
from syclone.lang.ir.ops import Opcode
from syclone.lang.ir.values import I32, Value, emit_op


def copy_async(
    destination: Buffer[u32], destination_index: i32, source: Buffer[u32], index: i32
) -> None:
    """Start copying four words from `source[index]` to `destination[destination_index]`.

    They may be read after `wait_copies` followed by a barrier.
    """
    if is_native("async_copy"):
        source.emit_access(
            Opcode.COPY_ASYNC, index, args=_get_local_address(destination, destination_index)
        )
    else:
        destination.store(destination_index, source.load(index, 4))


def commit_copies() -> None:
    """Commit this thread's copies since the previous call as one group, which may be empty."""
    if is_native("async_copy"):
        emit_op(Opcode.COMMIT_COPIES, [], [])


def wait_copies(pending: int) -> None:
    """Wait until at most the latest `pending` of this thread's copy groups are incomplete."""
    if is_native("async_copy"):
        emit_op(Opcode.WAIT_COPIES, [], [], pending=pending)


# mbarriers and bulk copies, which exist only where `is_native("bulk_copy")`.


def init_mbarrier(mbarriers: Buffer[u32], index: i32, count: int) -> None:
    """Initialize an mbarrier in two words of local memory. A phase ends after `count` arrivals."""
    emit_op(Opcode.INIT_MBARRIER, [], _get_local_address(mbarriers, index), arrivals=count)


def arrive_mbarrier(mbarriers: Buffer[u32], index: i32) -> None:
    """Arrive once for the whole sub-group. Every lane must call this."""
    emit_op(Opcode.ARRIVE_MBARRIER, [], _get_local_address(mbarriers, index))


def wait_mbarrier(mbarriers: Buffer[u32], index: i32, phase: i32) -> None:
    """Wait for the end of `phase`, which must be the current phase or the previous one."""
    emit_op(Opcode.WAIT_MBARRIER, [], [*_get_local_address(mbarriers, index), I32(phase & 1)])


def copy_bulk_async(
    destination: Buffer[u32],
    source: Buffer[u32],
    index: i32,
    word_count: int,
    mbarrier: Buffer[u32],
) -> None:
    """Start one copy of `word_count` words for the whole sub-group. Every lane must call this.

    Its completion counts as one arrival at `mbarrier`.
    """
    args = [
        *_get_local_address(destination, 0),
        *_get_local_address(mbarrier, 0),
        I32(4 * word_count),
    ]
    source.emit_access(Opcode.COPY_BULK_ASYNC, index, args=args)


def _get_local_address(buffer: Buffer[u32], index: i32) -> tuple[Value, ...]:
    return buffer.emit_access(Opcode.LOCAL_ADDRESS, index, 1)
