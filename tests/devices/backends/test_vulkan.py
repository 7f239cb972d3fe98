"""The `vulkan` backend's queue and limits."""

import _thread
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.devices import run_checks
from support.fake_host import FakeHost
from support.numpy_reference import compute_log_softmax
from support.real_model import MODEL_ID
from support.tiny_models import write_llama

import syclone
from syclone.devices import Device
from syclone.lang import Buffer, group_id, i32, kernel, thread_id, u8, u32
from syclone.lang.codegen.wgsl.writer import Shader
from syclone.loader.convert import convert_model
from syclone.probe.known_answers import build_model_checks

pytest.importorskip("wgpu")
from syclone.devices.backends.vulkan import queue as vulkan_queue
from syclone.devices.backends.vulkan.adapters import describe_adapter
from syclone.devices.backends.vulkan.runtime import create_device

pytestmark = pytest.mark.xdist_group("vulkan")


@kernel
def advance_state(state: Buffer[i32], addend: Buffer[i32]):
    if thread_id() == 0 and group_id() == 0:
        state[0] = (state[0] * 3 + addend[0]) % 1009


def test_copies_start_and_end_at_any_byte(vulkan, rng):
    host, buffer = np.zeros(37, np.uint8), vulkan.alloc(u8, 37)
    for _ in range(40):
        (start, stop), (first, last) = np.sort(rng.integers(0, 38, (2, 2))).tolist()
        host[start:stop] = rng.integers(0, 256, stop - start)
        vulkan.upload_async(buffer.slice(start), host[start:stop])
        assert (vulkan.download(buffer.slice(first, last - first)) == host[first:last]).all()


def test_a_large_buffer_is_uploaded_in_chunks(vulkan):
    values = np.arange(18 << 20, dtype=np.uint32)
    assert np.array_equal(vulkan.download(vulkan.put(u32, values)), values)


def test_uploads_replays_and_downloads_stay_ordered_in_each_thread(vulkan):
    def run_sequence(seed):
        state, addend = vulkan.alloc(i32, 1), vulkan.alloc(i32, 1)
        # The grid is so large that each launch is submitted by itself.
        launch = advance_state.over(512 * vulkan.info.compute_unit_count, vulkan.tuning.subgroup)(
            state, addend
        )
        replay, value, downloads = vulkan.record([launch] * 2), 0, []
        for i in range(seed, seed + 20):
            vulkan.upload_async(addend, np.array([i], np.int32))
            replay()
            value = (9 * value + 4 * i) % 1009
            downloads.append((vulkan.download_async(state), value))
        return [
            (get_result()[0], get_result()[0]) == (value, value)
            for get_result, value in downloads[::-1]
        ]

    with ThreadPoolExecutor(3) as pool:
        assert np.all(list(pool.map(run_sequence, (1, 100, 200))))


def test_a_download_may_be_dropped_or_interrupted_and_retried(vulkan):
    state, addend = vulkan.alloc(i32, 1), vulkan.put(i32, np.array([1], np.int32))
    replay = vulkan.record(
        [advance_state.over(60_000, vulkan.tuning.subgroup)(state, addend)] * 100
    )
    replay()
    vulkan.download_async(state)
    get_result = vulkan.download_async(state)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.01, _thread.interrupt_main).start()
        get_result()
        for _ in range(500):  # A fast GPU is done by now.
            time.sleep(0.01)
    assert get_result() == (3**100 - 1) // 2 % 1009


def test_the_process_exits_with_a_download_under_way(vulkan, tmp_path):
    source = """
from syclone.devices import open_device
from syclone.lang import u32
device = open_device("vulkan")
get_result = device.download_async(device.alloc(u32, 1 << 24))
"""
    result = FakeHost(tmp_path).run_script(source)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_closed_model_leaks_no_wgpu_objects(vulkan, tmp_path):
    from wgpu.backends.wgpu_native._helpers import generate_report

    path, kept = write_llama(tmp_path / "m.gguf", ("Q4_0",), layer_count=1, tie_embeddings=True), []
    gc.collect()
    gc.disable()  # Closing must free the memory by itself.
    try:
        for _ in range(3):
            with syclone.load(path, vulkan, 128, batch_size=64) as model:
                assert len(list(model.generate([1], 3, ignore_eos=True))) == 3
            kept.append({name: x["kept"] for name, x in generate_report()["hub"].items()})
    finally:
        gc.enable()
    assert kept[1] == kept[2]


@kernel
def sum_terms(out: Buffer[i32], terms: tuple[Buffer[i32], ...]):
    out[0] = sum([term[0] for term in terms])


def test_exceeding_a_limit_raises_and_leaves_the_device_usable(vulkan, monkeypatch):
    with pytest.raises(syclone.DeviceError, match="bytes in one allocation"):
        vulkan.alloc(u8, vulkan.info.max_allocation + 1)
    out, *terms = (vulkan.put(i32, np.array([i], np.int32)) for i in range(4))
    launch = sum_terms.over(1, vulkan.tuning.subgroup)(out, tuple(terms))
    with monkeypatch.context() as patch:
        patch.setitem(vulkan.runtime._queue.limits, "max-storage-buffers-per-shader-stage", 3)
        with pytest.raises(
            syclone.DeviceError, match=r"sum_terms needs 4 buffers; vulkan:\d binds 3"
        ):
            vulkan.run(launch)
    with pytest.raises(syclone.DeviceError, match="wgpu failed to compile broken"):
        vulkan.runtime._queue.create_pipeline(Shader("fn broken(", []), "broken")
    with pytest.raises(syclone.DeviceError, match="wgpu failed to queue commands"):
        vulkan.runtime._queue.submit_compute_pass([(vulkan_queue._dispatch, (1, 1, 1))])
    vulkan.run(launch)
    assert vulkan.download(out) == 6


def test_the_probe_catches_subgroups_that_are_smaller_than_claimed(vulkan):
    info = replace(vulkan.info, subgroups=(2 * max(vulkan.info.subgroups),))
    with pytest.raises(syclone.DeviceError, match="wrong results"):
        run_checks(build_model_checks(create_device(info)))


def test_a_driver_without_subgroups_is_rejected(vulkan):
    with pytest.raises(syclone.DeviceError, match="no sub-group operations"):
        create_device(replace(vulkan.info, subgroups=()))


def test_an_apple_gpu_is_described_without_vulkan():
    properties = {
        "adapter_type": "IntegratedGPU",
        "device": "Apple M2",
        "vendor": "",
        "description": "",
    }
    limits = {"max-buffer-size": 1 << 33, "max-storage-buffer-binding-size": 2**32 - 1}
    limits |= {"max-compute-workgroup-storage-size": 32 << 10}
    limits |= {"max-compute-invocations-per-workgroup": 1024, "max-compute-workgroup-size-x": 1024}
    adapter = SimpleNamespace(info=properties, limits=limits, features={"subgroup"})
    info = describe_adapter("vulkan:0", adapter, None)
    assert (info.vendor, info.kind, info.subgroups) == ("Apple", "integrated", (32,))
    assert info.max_allocation < 2**31 and info.has_unified_memory


@pytest.mark.parametrize(
    ("vendor", "lanes", "kilobytes"),
    [("NVIDIA", 32, 48), ("AMD", 64, 32), ("AMD", 32, 64), ("Intel", 8, 32), ("Apple", 32, 32)],
)
def test_the_largest_head_fits_each_vendors_limits(vulkan, tmp_path, vendor, lanes, kilobytes):
    seen = {}

    class RecordingDevice(Device):
        def record(self, steps):
            seen.update((step.specialization_key, step) for step in steps)
            return lambda: None

    # A CPU target's rolled loops use the same local memory, and translate faster.
    limits = {"subgroups": (lanes,), "local_memory": kilobytes << 10, "architecture": "cpu"}
    device = RecordingDevice(**vars(create_device(replace(vulkan.info, vendor=vendor, **limits))))
    path = write_llama(
        tmp_path / "m.gguf", ("Q4_0",), layer_count=1, head_dim=512, tie_embeddings=True
    )
    with syclone.load(path, device, 64) as model:
        for batch_size in (64, 1):
            model.logits([1] * 64, first=63, batch_size=batch_size)
    assert len(seen) > 8
    for launch in seen.values():
        assert launch.threads <= device.info.max_threads
        assert launch.build_ir(device.target).get_local_offsets()[1] <= device.info.local_memory


def test_the_real_model_matches_the_cpu(vulkan, tmp_path):
    convert_model(MODEL_ID, path := tmp_path / "smol.gguf", "q4_0")
    with syclone.load(path, vulkan, 32) as model:
        prompt = model.tokenize("Monday, Tuesday,")
        first, second = model.generate(prompt, 2, temperature=0)
    with syclone.load(path, "cpu", 32) as model:
        expected = compute_log_softmax(model.logits([*prompt, first.id], batch_size=1))
    assert (first.text, second.text) == (" Wednesday", ",")
    for token, logprobs in zip((first, second), expected[-2:], strict=True):
        assert abs(token.logprob - logprobs[token.id]) < 0.3  # Both quantize activations.
