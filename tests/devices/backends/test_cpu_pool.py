"""The `cpu` backend's thread pool."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support.servers import wait_until

import syclone
from syclone.devices import host
from syclone.devices.backends.cpu import runtime as cpu
from syclone.devices.backends.cpu.worker import RING_SIZE
from syclone.lang import Buffer, group_count, group_id, i32, kernel, lane_id

SCRIPT = """
import sys, threading, psutil
{before}
from syclone.devices.backends.cpu import runtime as cpu
from syclone.lang import Buffer, i32, kernel, lane_id

@kernel
def count(total: Buffer[i32], passes: i32):
    for _ in range(passes):
        if lane_id() == 0:
            total.atomic_add(0, 1)

device = cpu.create_device(*cpu.list_devices())
total = device.alloc(i32, 1)
record = lambda passes: device.record([count.over(64, device.tuning.subgroup)(total, passes)])
record(1)()
assert device.download(total) == 64
{after}
"""


def run_in_subprocess(directory, before="", after=""):
    (directory / "child.py").write_text(SCRIPT.format(before=before, after=after))
    result = subprocess.run(
        [sys.executable, directory / "child.py"], capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def create_device(threads):
    return cpu.create_device(*cpu.list_devices(), threads=threads)


@kernel
def rotate_and_increment(out: Buffer[i32], before: Buffer[i32]):
    if lane_id() == 0:
        out[group_id()] = before[(group_id() + 1) % group_count()] + 1


def build_passes(device, a, b):
    launch = rotate_and_increment.over(a.size, device.tuning.subgroup)
    return [launch(b, a), launch(a, b)]


@pytest.mark.parametrize(("threads", "groups"), [(1, 3), (3, 1), (5, 101)])
def test_steps_run_in_order_also_past_the_end_of_the_ring(threads, groups):
    device, start = create_device(threads), np.arange(groups, dtype=np.int32) * 7
    a, b, count = device.put(i32, start), device.alloc(i32, groups), RING_SIZE + 10
    device.run(*build_passes(device, a, b) * (count // 2))
    assert (device.download(a) == np.roll(start, -count) + count).all()


def test_idle_threads_sleep_and_wake_again():
    device = create_device(3)
    a, b = device.alloc(i32, 50), device.alloc(i32, 50)
    replay = device.record(build_passes(device, a, b))

    def get_worker_cpu_time():
        """A worker that spins or polls would keep accumulating CPU time."""
        ids = {worker.native_id for worker in device.runtime._pool._workers}
        return sum(x.user_time + x.system_time for x in psutil.Process().threads() if x.id in ids)

    def are_workers_asleep():
        sleepers = list(device.runtime._pool._work_available._waiters)
        before = get_worker_cpu_time()
        time.sleep(0.2)
        same = list(device.runtime._pool._work_available._waiters) == sleepers
        return len(sleepers) == 3 and same and get_worker_cpu_time() - before < 0.02

    replay()
    device.wait_until_idle()
    wait_until(are_workers_asleep, 10)
    replay()
    assert (device.download(a) == 4).all()


def test_a_graph_is_one_native_call_per_thread(monkeypatch):
    device, calls = create_device(1), []
    a, b = device.alloc(i32, 50), device.alloc(i32, 50)
    replay, work = device.record(build_passes(device, a, b) * 500), device.runtime._pool._run_tasks
    monkeypatch.setattr(
        device.runtime._pool, "_run_tasks", lambda *args: calls.append(1) or work(*args)
    )
    replay()
    device.wait_until_idle()
    assert len(calls) <= 2 and (device.download(a) == 1000).all()


def test_models_in_several_threads_share_the_pool(tmp_path):
    from support.tiny_models import write_llama

    path = write_llama(tmp_path / "m.gguf", ("Q4_0",), layer_count=1, tie_embeddings=True)

    def generate_tokens(seed):
        with syclone.load(path, "cpu", 128, batch_size=64) as model:
            tokens = model.generate([seed], 100, seed=seed, ignore_eos=True)
            return [(token.id, token.logprob) for token in tokens]

    sequential = [generate_tokens(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate_tokens, range(4))) == sequential


@pytest.mark.skipif(not hasattr(psutil.Process, "cpu_affinity"), reason="macOS has no affinity")
def test_workers_respect_the_process_affinity(tmp_path):
    last = psutil.Process().cpu_affinity()[-1]
    after = """
workers = [x.native_id for x in threading.enumerate() if x.name == "syclone-cpu"]
owners = workers if sys.platform == "linux" else [None]
print(len(workers), [psutil.Process(owner).cpu_affinity() for owner in owners])
"""
    assert (
        run_in_subprocess(tmp_path, f"psutil.Process().cpu_affinity([{last}])", after)
        == f"1 [[{last}]]"
    )


@pytest.mark.parametrize(
    ("allowed", "files", "cores"),
    [
        (range(8), {}, 4),
        ([0, 1, 2], {}, 2),
        ([0, 2, 4], {"siblings": True}, 3),
        ([0, 1], {"siblings": True}, 1),
        (range(8), {"cpu.max": "150000 100000\n"}, 2),
        (range(8), {"cpu.max": "max 100000\n"}, 4),
        (range(8), {"cpu.cfs_quota_us": "250000\n", "cpu.cfs_period_us": "100000\n"}, 3),
        (range(8), {"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100000\n"}, 4),
        (None, {}, 4),
    ],
)
def test_one_thread_for_each_core_that_may_be_used(monkeypatch, allowed, files, cores):
    def read_text(path):
        if "siblings" in path and "siblings" in files:
            return str(int(path.split("/")[-3].removeprefix("cpu")) // 2)
        return files.get(path.rpartition("/")[2], "")

    process = type("Process", (), {"cpu_affinity": lambda _: allowed} if allowed else {})
    monkeypatch.setattr(host, "_read_text", read_text)
    monkeypatch.setattr(psutil, "Process", process)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 8 if logical else 4)
    assert host.count_usable_cores() == cores


def test_the_process_exits_with_much_work_queued(tmp_path):
    after = """
replay = device.record([count.over(64, device.tuning.subgroup)(total, 2_000_000)] * 8000)
replay()
del replay, total
print("leaving")
"""
    assert run_in_subprocess(tmp_path, after=after) == "leaving"


def test_ctrl_c_interrupts_a_wait_and_leaves_the_queue_consistent(tmp_path):
    after = """
import _thread
replay = record(100_000)
try:
    threading.Timer(0.05, _thread.interrupt_main).start()
    while True:
        replay()
        device.wait_until_idle()
except KeyboardInterrupt:
    device.upload_async(total, device.download(total) * 0)
record(2)()
print(device.download(total))
"""
    assert run_in_subprocess(tmp_path, after=after) == "[128]"


def test_ctrl_c_after_any_call_leaves_no_lock_held(tmp_path):
    """Python runs signal handlers when a function starts, and when a C function returns."""
    after = """
import gc, itertools
replay = record(100)
gc.disable()  # An exception in a finalizer would be printed.

def interrupt_at(event_index):
    indices = itertools.count()
    def on_event(frame, event, argument):
        if event in ("call", "c_return") and next(indices) == event_index:
            raise KeyboardInterrupt
    try:
        sys.setprofile(on_event)
        replay()
        device.wait_until_idle()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    return False

interrupt_count = 0
for event_index in range(100):
    interrupt_count += interrupt_at(event_index)
    other_thread = threading.Thread(target=device.download, args=(total,))
    other_thread.start()
    other_thread.join()
print(interrupt_count > 10, device.download(total) % 6400)
"""
    assert run_in_subprocess(tmp_path, after=after) == "True [64]"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_while_another_thread_submits_can_compute(tmp_path):
    after = """
import os, signal, warnings
warnings.simplefilter("ignore", DeprecationWarning)
replay, stop_event = record(1000), threading.Event()

def submit_until_stopped():
    while not stop_event.is_set():
        replay()
        device.wait_until_idle()

thread = threading.Thread(target=submit_until_stopped)
thread.start()
statuses = set()
for _ in range(5):
    if (pid := os.fork()) == 0:
        signal.alarm(60)
        initial_total = device.download(total)[0]
        record(2)()
        increment = device.download(total)[0] - initial_total
        os._exit(0 if (initial_total % 64000, increment) == (64, 128) else 1)
    statuses.add(os.waitpid(pid, 0)[1])
stop_event.set()
thread.join()
print(statuses)
"""
    assert run_in_subprocess(tmp_path, after=after) == "{0}"


@pytest.mark.parametrize("threads", [0, -1, 1025])
def test_an_invalid_thread_count_is_rejected(threads):
    with pytest.raises(syclone.InputError, match="threads must be from 1 to 1024"):
        create_device(threads)
