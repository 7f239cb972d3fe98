"""`syclone inspect`."""

import json
import shutil
import struct
from dataclasses import replace

import pytest
from support.model_files import write_gguf, write_json
from support.tiny_models import write_llama
from typer.testing import CliRunner

import syclone
from syclone.cli import app
from syclone.engine.config import LoadConfig
from syclone.loader.convert import convert_model
from syclone.tools.inspect import inspect_model

pytestmark = pytest.mark.xdist_group("families")


def get_report(path, device=None, **options):
    return inspect_model(path, LoadConfig(device=device, sequences=1, **options))


def run_inspect_command(*arguments):
    result = CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_the_memory_estimate_equals_what_load_allocates(tiny_checkpoints):
    path = tiny_checkpoints("llama").path
    report = json.loads(run_inspect_command(path, "--device", "cpu", "--ctx-size", 200, "--json"))
    with syclone.load(path, "cpu", 200, sequences=1) as model:
        expected = {"devices": ["cpu"], "context": 200, "bytes": model.memory, "shortage": None}
    assert report["memory"] == expected
    assert report["parameters"] == tiny_checkpoints("llama").model.num_parameters()
    values = [report[key] for key in ("architecture", "layers", "context", "supported", "reason")]
    assert values == ["llama", 2, 256, True, None]


def test_types_are_listed_by_parameter_fraction(tmp_path):
    path = write_llama(tmp_path / "m.gguf", ("Q4_0", "Q8_0", "Q4_0"), layer_count=1, vocab_size=320)
    # Q8_0 goes to output (320 x 96), attn_v (64 x 96) and ffn_up (160 x 96).
    q4, q8, f32 = get_report(path, "cpu").types
    assert (q4.type, q4.tensors, q8.type, q8.tensors, f32.type) == ("Q4_0", 6, "Q8_0", 3, "F32")
    assert q8.share == pytest.approx(544 / (544 + 960 + 3))
    lines = run_inspect_command(path, "--device", "cpu").splitlines()
    assert "types         Q4_0 63.7%, Q8_0 36.1%, F32 0.2%" in lines
    assert lines[-1] == "fits          yes, on cpu"


def test_a_checkpoint_is_reported_like_its_gguf_without_conversion(
    tiny_checkpoints, tmp_path, monkeypatch
):
    convert_model(tiny_checkpoints("llama").checkpoint, tmp_path / "m.gguf", "bf16")
    expected = get_report(tmp_path / "m.gguf", "cpu")
    monkeypatch.setattr("syclone.formats.hf.weights.StoredTensor.read_array", pytest.fail)
    monkeypatch.setattr("syclone.loader.metadata._FILLER_SIZE", 1024)
    assert (
        replace(get_report(tiny_checkpoints("llama").checkpoint, "cpu"), path=expected.path)
        == expected
    )


def test_a_model_that_does_not_fit_still_has_a_memory_estimate(tiny_checkpoints, monkeypatch):
    expected = get_report(tiny_checkpoints("llama").path, "cpu").memory
    monkeypatch.setattr("syclone.engine.executor.placement.get_available_bytes", lambda *_: 1000)
    report = get_report(tiny_checkpoints("llama").path, "cpu")
    assert report.supported
    assert replace(report.memory, shortage=None) == expected
    assert "but 0.0 MiB is available" in report.memory.shortage


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"architecture": "mamba9"}, "the architecture 'mamba9' is not supported"),
        ({"metadata": {"attention.max_alibi_bias": 8.0}}, "the key llama.attention.max_alibi_bias"),
    ],
)
def test_an_unsupported_file_is_described_with_the_reason(tmp_path, options, reason):
    report = get_report(write_llama(tmp_path / "m.gguf", **options))
    assert (report.supported, report.memory) == (False, None)
    assert (report.layers, report.context) == (2, 2048)
    assert report.reason.startswith(reason)


def test_an_unknown_type_is_reported_by_its_number(tmp_path):
    path = write_llama(tmp_path / "m.gguf")
    entry = b"output_norm.weight" + struct.pack("<IQ", 1, 96)
    path.write_bytes(path.read_bytes().replace(entry + bytes(4), entry + struct.pack("<I", 139)))
    report = get_report(path)
    assert [stats.type for stats in report.types] == ["F32", "139"]
    assert report.reason == "the tensor 'output_norm.weight' has the unknown type 139"


def test_a_checkpoint_that_cannot_be_converted_has_a_reason(tiny_checkpoints, tmp_path):
    directory = shutil.copytree(tiny_checkpoints("llama").checkpoint, tmp_path / "m")
    write_json(directory / "config.json", {"model_type": "bert"})
    assert 'model_type = "bert" is not supported' in run_inspect_command(directory)


def test_metadata_cannot_inject_terminal_escape_sequences(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {"general.name": "田\x1b[2J\nsupported     yes"})
    assert "name          田\\x1b[2J\\nsupported     yes" in run_inspect_command(path).splitlines()


def test_invalid_arguments_raise(tiny_checkpoints, tmp_path):
    with pytest.raises(syclone.ModelError, match="no such file"):
        get_report(tmp_path / "absent.gguf")
    with pytest.raises(syclone.Error, match="'tpu'"):
        get_report(tiny_checkpoints("llama").path, "tpu")
    with pytest.raises(syclone.InputError, match="ctx_size"):
        get_report(tiny_checkpoints("llama").path, "cpu", ctx_size=0)
