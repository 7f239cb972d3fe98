"""`compile`, `tune` and `bench --matmul`."""

import json
import shutil

import pytest
from support.devices import require_device
from support.tiny_models import write_llama
from typer.testing import CliRunner

import syclone
from syclone.cli import app
from syclone.devices.backends.registry import BACKENDS
from syclone.devices.compilers import offline


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vendors")
    return write_llama(directory / "m.gguf", ("Q4_0",), layer_count=1, tie_embeddings=True)


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_compile_writes_source_with_no_compiler(model, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    out = tmp_path / "Абв 田中"
    result = run_command("compile", model, "--target", "bmg-g21", "--out", out)
    assert result.stderr == "only the source is written, as ocloc is not installed\n"
    assert sorted(result.stdout.splitlines()) == sorted(map(str, out.rglob("*.cl")))
    source = next(out.glob("compute_prefill_attention-*.cl")).read_text()
    assert "intel_reqd_sub_group_size(16)" in source and "matrix_mad_k16" in source
    assert "matrix_mad_k16" in next(out.glob("probe/tile_matmul-*.cl")).read_text()


def test_compile_writes_binaries(model, tmp_path):
    if not any(map(shutil.which, offline._CLANG_NAMES)):
        pytest.skip("clang is not installed")
    run_command("compile", model, "--target", "gfx90a", "--out", tmp_path, "--matmul", "builtin")
    sources = list(tmp_path.rglob("*.hip"))
    assert {"compute_gemv", "compute_mma_gemm", "compute_decode_attention_simt"} <= {
        x.stem.split("-")[0] for x in sources
    }
    assert all(x.with_suffix(".hsaco").read_bytes().startswith(b"\x7fELF") for x in sources)


@pytest.mark.parametrize("target", ["sm_70", "gfx", "a770", "hopper", ""])
def test_compile_rejects_an_unknown_target(model, tmp_path, target):
    with pytest.raises(syclone.InputError, match=f"unknown target '{target}': use sm_75"):
        run_command("compile", model, "--target", target, "--out", tmp_path)


def test_tune_reports_each_trial_and_can_be_undone(model, tmp_path, monkeypatch):
    from syclone import devices

    cpu = require_device("cpu")
    monkeypatch.setenv("SYCLONE_CACHE", str(tmp_path))
    monkeypatch.setattr(devices, "open_device", lambda *_: BACKENDS["cpu"].open_device(cpu.info))
    result = run_command("tune", model, "--parameter", "product_groups", "-r", 1)
    assert result.stderr.startswith("product_groups = 4: ") and "tokens/s in tg32" in result.stderr
    assert result.stdout.startswith("cpu now runs with ")
    run_command("tune", "--reset")
    assert BACKENDS["cpu"].open_device(cpu.info).tuning == cpu.default_tuning
    with pytest.raises(syclone.InputError, match="unknown parameter 'subgroup'"):
        run_command("tune", model, "--parameter", "subgroup")


@pytest.mark.xdist_group("sycl:cpu")
def test_bench_compares_libraries_in_one_table(model, monkeypatch):
    from syclone.tools import bandwidth

    require_device("sycl:cpu")
    monkeypatch.setattr(bandwidth, "measure_read_bandwidth", lambda _: 1e9)
    options = "-p", 32, "-n", 0, "-r", 1, "--device", "sycl:cpu", "-o", "json"
    result = run_command("bench", "-m", model, *options, "--matmul", "onednn,builtin")
    assert [row["matmul"] for row in json.loads(result.stdout)] == ["onednn", "builtin"]
