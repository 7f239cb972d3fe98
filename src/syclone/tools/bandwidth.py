"""Measure a device's memory read bandwidth, which bounds decode speed."""

import time

from syclone.devices import Device
from syclone.lang import Buffer, group_id, group_size, i32, kernel, thread_id, u32

_MAX_BUFFER_BYTES = 1 << 30
_PASS_COUNT = 8
_RUN_COUNT = 3
_LOADS_IN_FLIGHT = 4
_OS_PAGE_WORDS = 1024


@kernel
def read_buffer(out: Buffer[u32], data: Buffer[u32], group_words: i32, load_words: int) -> None:
    """XOR-reduce each work-group's `group_words` words of `data` to one word per thread."""
    checksum, stride = u32(0), load_words * group_size()
    for start in range(
        group_id() * group_words, (group_id() + 1) * group_words, _LOADS_IN_FLIGHT * stride
    ):
        for i in range(_LOADS_IN_FLIGHT):
            for word in data.stream(start + i * stride + load_words * thread_id(), load_words):
                checksum ^= word
    out[group_id() * group_size() + thread_id()] = checksum


@kernel
def touch_pages(data: Buffer[u32], group_words: i32) -> None:
    """Write to every OS page, because the OS maps all unwritten pages to one zero page."""
    for index in range(thread_id() * _OS_PAGE_WORDS, group_words, group_size() * _OS_PAGE_WORDS):
        data[group_id() * group_words + index] = 1


def measure_read_bandwidth(device: Device) -> float:
    """Return bytes per second: the best of several runs over a buffer far larger than any cache."""
    tuning = device.tuning
    group_count = device.info.compute_unit_count * tuning.gemv.groups_per_compute_unit
    thread_count = tuning.gemv.threads
    nbytes = min(_MAX_BUFFER_BYTES, device.info.max_allocation, device.info.memory // 8)
    iteration_words = _LOADS_IN_FLIGHT * tuning.load_words * thread_count
    group_words = nbytes // 4 // group_count // iteration_words * iteration_words
    out = device.alloc(u32, group_count * thread_count)
    data = device.alloc(u32, group_count * group_words)
    device.run(touch_pages.over(group_count, thread_count)(data, group_words))
    launch = read_buffer.over(group_count, thread_count, tuning.gemv.resident_groups)
    replay = device.record([launch(out, data, group_words, tuning.load_words)] * _PASS_COUNT)
    durations = []
    for _ in range(_RUN_COUNT):
        device.wait_until_idle()
        start = time.perf_counter()
        replay()
        device.wait_until_idle()
        durations.append(time.perf_counter() - start)
    return _PASS_COUNT * data.nbytes / min(durations)
