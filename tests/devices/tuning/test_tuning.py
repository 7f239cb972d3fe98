"""The GPU table, clamping to device limits, and `tune`."""

from dataclasses import replace

import pytest
from support.devices import require_device
from support.tiny_models import write_llama

import syclone
from syclone.devices import Device, DeviceInfo
from syclone.devices.backends.compile_only import create_compile_only_device, get_collected_launches
from syclone.devices.backends.registry import BACKENDS
from syclone.devices.tuning import presets, store
from syclone.devices.tuning.gpu_table import (
    ARCHITECTURES,
    find_architecture,
    find_intel_architecture,
    select_tuning,
)
from syclone.kernels.elementwise.fusion import RowBuffer, materialize_rows
from syclone.lang import f32
from syclone.tools import autotune
from syclone.tools.export_kernels import collect_kernels


def make_info(architecture, subgroups, local_memory=1 << 16, max_threads=1024, has_dpas=False):
    limits = local_memory, max_threads, subgroups
    return DeviceInfo("x:0", "X", architecture, "1", 8, 1, 1, *limits, has_dpas=has_dpas)


@pytest.mark.parametrize(
    ("ip_version", "name", "subgroup", "intrinsic", "decode_threads"),
    [
        ((12, 0), "xe-lp", 8, None, 128),
        ((12, 10), "xe-lp", 8, None, 128),
        ((12, 55), "alchemist", 8, "dpas", 128),
        ((12, 71), "meteor-lake", 8, None, 128),
        ((12, 74), "arrow-lake-h", 8, "dpas", 128),
        ((12, 60), "ponte-vecchio", 16, "dpas", 256),
        ((12, 61), "ponte-vecchio", 16, None, 128),
        ((20, 1), "battlemage", 16, "dpas", 256),
        ((20, 4), "lunar-lake", 16, "dpas", 256),
        ((30, 0), "panther-lake", 16, "dpas", 256),
        ((30, 4), "nova-lake", 16, "dpas", 256),
        ((35, 11), "crescent-island", 16, "dpas", 256),
        ((40, 0), "xe", 16, "dpas", 256),
        ((0, 0), "xe", 16, None, 128),
    ],
)
def test_intel_gpus_are_tuned_by_reported_features(
    ip_version, name, subgroup, intrinsic, decode_threads
):
    row = find_intel_architecture(*ip_version)
    limits = row.local_memory, row.max_threads
    tuning = select_tuning(
        "sycl", make_info(row.name, (subgroup, 32), *limits, has_dpas=bool(intrinsic))
    )
    assert (row.name, tuning.subgroup, tuning.mma_intrinsic) == (name, subgroup, intrinsic)
    assert tuning.decode_attention.threads == decode_threads


def test_targets_by_their_names():
    names = "sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120 gfx906 gfx942 gfx1030 gfx1151 bmg-g21"
    rows = "turing ampere geforce geforce hopper blackwell geforce gcn cdna rdna rdna3 battlemage"
    assert [find_architecture(name).name for name in names.split()] == rows.split()
    assert find_architecture("sm_70") is find_architecture("") is None


def test_a_device_that_lacks_its_rows_sub_groups_gets_safe_values():
    assert select_tuning("sycl", make_info("alchemist", (16, 32))) == presets.INTEL_GPU
    with pytest.raises(syclone.DeviceError, match="only sub-groups"):
        select_tuning("sycl", make_info("alchemist", (4,)))


@pytest.mark.parametrize("row", ARCHITECTURES, ids=lambda row: row.name)
def test_a_typical_part_needs_no_clamping(row):
    limits = make_info(row.name, (row.tuning.subgroup,), row.local_memory, row.max_threads)
    limits = replace(limits, has_dpas=row.tuning.mma_intrinsic == "dpas")
    assert select_tuning(row.backend, limits) == row.tuning


@pytest.mark.parametrize("target", ["bmg-g21", "sm_80", "gfx90a"])
def test_a_model_fits_a_device_with_lower_limits(tmp_path, target):
    device = create_compile_only_device(target)
    info = replace(device.info, local_memory=48 << 10, max_threads=256)
    device = replace(
        device, info=info, tuning=select_tuning(find_architecture(target).backend, info)
    )
    path = write_llama(
        tmp_path / "m.gguf", ("Q4_0",), layer_count=1, head_count=16, kv_head_count=1, head_dim=256
    )
    collect_kernels(path, device)
    largest = {launch.kernel: launch for launch in get_collected_launches(device).values()}
    assert max(launch.threads for launch in get_collected_launches(device).values()) == 256
    assert (
        max(device.translate_launch(x).get_local_offsets()[1] for x in largest.values()) <= 48 << 10
    )


def test_a_kernel_that_exceeds_the_limits_is_never_compiled(monkeypatch):
    device = require_device("xe-lp")
    monkeypatch.setattr(
        type(device.program_loader.optimized.compiler), "_compile_source", pytest.fail
    )
    rows = RowBuffer(device.alloc(f32, 8), 8, 8)
    with pytest.raises(syclone.DeviceError, match=r"needs 512 threads .* has 256"):
        device.run(materialize_rows.over(1, 512)(rows, rows))


@pytest.fixture
def run_tuner(tmp_path, monkeypatch):
    """Tunes one parameter of a CPU device that has its own cache key, with scripted speeds."""
    cpu = require_device("cpu")
    info = replace(cpu.info, name=str(tmp_path))
    path = write_llama(tmp_path / "m.gguf", ("Q4_0",), layer_count=1, tie_embeddings=True)

    def run_search(speeds, faulty_value=None):
        tried_values = []

        class InstrumentedDevice(Device):
            def with_tuning(self, tuning):
                tried_values.append(tuning.gemv.groups_per_compute_unit)
                return super().with_tuning(tuning)

            def download_async(self, buffer):
                get_result = super().download_async(buffer)
                return lambda: get_result() * (2 if tried_values[-1] == faulty_value else 1)

            def download(self, buffer):
                return self.download_async(buffer)()

        device = InstrumentedDevice(
            **vars(BACKENDS["cpu"].open_device(info, info.compute_unit_count))
        )
        monkeypatch.setattr(autotune, "measure_throughput", lambda *_: speeds[tried_values[-1]])
        trials = list(autotune.tune_parameters(path, device, ["product_groups"], 1))
        reopened = BACKENDS["cpu"].open_device(info, info.compute_unit_count)
        store.save_overrides(device.info, device.default_tuning, {})
        outcomes = [(trial.value, trial.outcome) for trial in trials]
        return outcomes, reopened.tuning.gemv.groups_per_compute_unit

    return run_search


def test_tune_stores_only_a_significant_speedup(run_tuner):
    speeds = {4: [99, 100, 110], 8: [108, 109, 110], 2: [120, 121, 122], 1: [90, 90, 90]}
    trials, stored = run_tuner(speeds)
    assert trials == [(4, "default"), (8, "no gain"), (2, "faster"), (1, "no gain")] and stored == 2


def test_tune_rejects_a_faster_value_with_wrong_logits(run_tuner):
    trials, stored = run_tuner({4: [100], 8: [200], 2: [100]}, faulty_value=8)
    assert trials[1] == (8, "its logits are off by 100%") and stored == 4
