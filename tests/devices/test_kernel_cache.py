"""The disk cache of kernels and probe results, under concurrency, corruption and eviction."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.devices import require_device
from support.fake_host import FakeHost, wait_for_process
from support.tiny_models import write_llama

import syclone
from syclone.devices import kernel_cache
from syclone.devices.compilers import program_cache
from syclone.kernels.elementwise.fusion import RowBuffer, materialize_rows
from syclone.lang import f32


@pytest.fixture(scope="module")
def concurrent_run(tmp_path_factory):
    """Fill an empty cache from two processes at once. Return it, their results and a launcher."""
    directory = tmp_path_factory.mktemp("Абв 田中 (x86)")
    host = FakeHost(directory)
    model = write_llama(directory / "m.gguf", ("Q4_0",), layer_count=1, tie_embeddings=True)
    command = "-m", "syclone", "run", model, "w1 w2", "--raw", "--device=cpu", "-n8", "--seed=1"

    def start_run(cache):
        return host.start_python(*command, SYCLONE_CACHE=str(cache))

    results = [
        wait_for_process(process) for process in [start_run(directory / "cache") for _ in range(2)]
    ]
    return directory / "cache", results, start_run


def copy_cache(cache, directory):
    """Wine 8 lacks the system call that the default `copy_function` uses."""
    return shutil.copytree(cache, directory / "cache", copy_function=shutil.copyfile)


def get_entry_times(cache):
    return {path: path.stat().st_mtime_ns for path in cache.glob("*/*")}


def test_concurrent_writers_leave_a_consistent_cache(concurrent_run):
    cache, (first, second), start_run = concurrent_run
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    before = get_entry_times(cache)
    assert {path.parent.name for path in before} == {"kernels", "verdicts"}
    assert (
        first.stdout and first.stdout == second.stdout == wait_for_process(start_run(cache)).stdout
    )
    assert get_entry_times(cache) == before


def test_corrupt_entries_are_rebuilt(concurrent_run, tmp_path):
    cache, (first, _), start_run = concurrent_run
    damaged = copy_cache(cache, tmp_path)
    damaged_paths = [*damaged.glob("verdicts/*"), *sorted(damaged.glob("kernels/*"))[:6]]
    for i, path in enumerate(damaged_paths):
        content = path.read_bytes()
        path.write_bytes([content[:-9], b"", content[:40] + bytes(len(content) - 40)][i % 3])
    before = get_entry_times(damaged)
    assert wait_for_process(start_run(damaged)).stdout == first.stdout
    assert all(get_entry_times(damaged)[path] != before[path] for path in damaged_paths)


def test_a_cache_that_cannot_be_written(concurrent_run, tmp_path):
    cache, (first, _), start_run = concurrent_run
    unwritable = copy_cache(cache, tmp_path)
    # Unlike permissions, these stop the superuser too.
    shutil.rmtree(unwritable / "verdicts")
    (unwritable / "verdicts").touch()
    for path in sorted(unwritable.glob("kernels/*"))[:3]:
        path.unlink()
        path.mkdir()
    result = wait_for_process(start_run(unwritable))
    assert (result.returncode, result.stdout) == (0, first.stdout)


def test_a_module_in_any_directory_changes_the_source_hash(tmp_path):
    def hash_package(path, content):
        package = tmp_path / f"{len(list(tmp_path.iterdir()))}"
        (package / path).parent.mkdir(parents=True)
        (package / path).write_text(content)
        return kernel_cache.hash_sources(package)

    modules = [("new/deep/a.py", "x = 1"), ("new/deep/a.py", "x = 2"), ("other/a.py", "x = 1")]
    hashes = [hash_package(*module) for module in [*modules, modules[0]]]
    assert len(set(hashes)) == 3 and hashes[0] == hashes[-1]
    assert kernel_cache.hash_sources() == kernel_cache.hash_sources(Path(syclone.__file__).parent)


def test_the_least_recently_used_entries_are_evicted(tmp_path, monkeypatch):
    monkeypatch.setenv("SYCLONE_CACHE", str(tmp_path))
    monkeypatch.setattr(kernel_cache, "MAX_DIRECTORY_BYTES", limit := 1 << 20)
    payload = bytes(50_000)
    for index in range(100):
        kernel_cache.write_entry("kernels", f"{index}", payload)
        os.utime(kernel_cache._get_path("kernels", f"{index}"), (index, index))
        assert kernel_cache.read_entry("kernels", "0") == payload
        assert sum(path.stat().st_size for path in tmp_path.glob("kernels/*")) <= limit
    kept = [index for index in range(1, 100) if kernel_cache.read_entry("kernels", f"{index}")]
    assert kept == list(range(100 - len(kept), 100)) and len(kept) >= 15


@pytest.mark.xdist_group("sycl:cpu")
@pytest.mark.parametrize("is_rejected", [False, True], ids=["accepted", "rejected"])
def test_a_sycl_binary_is_reused_unless_the_driver_rejects_it(tmp_path, monkeypatch, is_rejected):
    device = require_device("sycl:cpu")
    monkeypatch.setenv("SYCLONE_CACHE", str(tmp_path))
    values = np.arange(8, dtype=np.float32)
    source, out = RowBuffer(device.put(f32, values), 8, 8), RowBuffer(device.alloc(f32, 8), 8, 8)
    launch = materialize_rows.over(1, device.tuning.subgroup)(out, source)
    monkeypatch.setattr(program_cache, "_loaded_programs", {})
    device.compile_kernels([launch])
    environment = f"{device.target} {device.program_loader.compiler.fingerprint}"
    ((_, binary),) = kernel_cache.read_binaries([launch], environment)
    if is_rejected:
        kernel_cache.write_binaries([(launch, replace(binary, code=bytes(64)))], environment)
    else:
        monkeypatch.setattr(device.program_loader.compiler, "compile_functions", pytest.fail)
    program_cache._loaded_programs.clear()
    device.run(launch)
    np.testing.assert_array_equal(device.download(out.values), values)
