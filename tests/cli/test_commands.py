"""The CLI, run in subprocesses."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.numpy_reference import compute_llama_logits, compute_log_softmax
from support.tiny_models import write_llama
from typer.testing import CliRunner

import syclone
from syclone.cli import app
from syclone.cli.options import decode_argument
from syclone.utils.paths import get_cache_directory


def run_cli(*args, **environment):
    return subprocess.run(
        [sys.executable, "-m", "syclone", *map(str, args)],
        capture_output=True,
        env=os.environ | environment,
        timeout=300,
    )


def get_stdout(*args, **environment):
    result = run_cli(*args, **environment)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode().replace(os.linesep, "\n")


def get_error_line(*args):
    result = run_cli(*args)
    (line,) = result.stderr.decode().splitlines()
    assert (result.returncode, result.stdout) == (1, b"")
    return line


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli") / "Абв 田中 (x86)"
    directory.mkdir()
    return write_llama(directory / "m.gguf")


def test_run_prints_what_python_generates_in_any_console_encoding(path):
    with syclone.load(path) as model:
        raw = "".join(token.text for token in model.generate("w1 é", 20, seed=4))
        chat = model.chat([{"role": "user", "content": "w1 é"}], max_tokens=20, seed=4).content
    arguments = "run", path, "w1 é", "--max-tokens", 20, "--seed", 4
    assert get_stdout(*arguments, "--raw", PYTHONIOENCODING="ascii") == raw + "\n"
    assert get_stdout(*arguments) == chat + "\n"


def test_bench_reports_one_row_per_case(path):
    rows = json.loads(
        get_stdout("bench", "-m", path, "-p", "9,33", "-n", 5, "-d", "0,64", "-r", 2, "-o", "json")
    )
    assert [(row["n_prompt"], row["n_gen"], row["n_depth"]) for row in rows] == [
        (*case, depth) for depth in (0, 64) for case in ((9, 0), (33, 0), (0, 5))
    ]
    for row in rows:
        assert row["avg_ts"] == pytest.approx(np.mean(row["samples_ts"]))
        assert row["stddev_ts"] == pytest.approx(np.std(row["samples_ts"], ddof=1))
        assert (row["bandwidth_share"] is not None) == bool(row["n_gen"])


def test_perplexity_scores_the_second_half_of_each_chunk(path, tmp_path):
    text = "a line of text\nand é another\n" * 4
    ids = syclone.Tokenizer.from_gguf(path).encode(text.removesuffix("\n"))
    losses = []
    for start in range(0, len(ids) - 31, 32):
        chunk = [1, *ids[start + 1 : start + 32]]
        losses += list(
            -compute_log_softmax(compute_llama_logits(path, chunk))[range(16, 31), chunk[17:]]
        )
    (tmp_path / "windows.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    words = get_stdout("perplexity", path, tmp_path / "windows.txt", "--ctx-size", 32).split()
    assert float(words[2]) == pytest.approx(np.exp(np.mean(losses)), rel=2e-3)


def test_convert_writes_a_model_that_runs(path, tmp_path):
    get_stdout("convert", path, tmp_path / "q.gguf", "--type", "q8_0")
    assert (tmp_path / "q.gguf").stat().st_size < path.stat().st_size / 3
    np.testing.assert_allclose(
        compute_llama_logits(tmp_path / "q.gguf", [1, 9]),
        compute_llama_logits(path, [1, 9]),
        atol=0.15,
    )


@pytest.mark.parametrize("kept_bytes", [None, 0, 100, -100, "foreign"])
def test_the_error_for_an_invalid_file_includes_its_path(path, tmp_path, kept_bytes):
    invalid_path = tmp_path / "bad.gguf"
    if kept_bytes is not None:
        invalid_path.write_bytes(
            b"<html>" * 99 if kept_bytes == "foreign" else path.read_bytes()[:kept_bytes]
        )
    assert str(invalid_path) in get_error_line("run", invalid_path, "hello")


def test_other_user_errors_print_one_line(path, tmp_path):
    assert "exceeds the context length of 8" in get_error_line(
        "run", path, "far too long a prompt", "--ctx-size", 8
    )
    assert "temperature" in get_error_line("run", path, "a", "--temperature", -1)
    assert "'tpu'" in get_error_line("run", path, "a", "--device", "tpu")
    assert "'1,x'" in get_error_line("bench", "-m", path, "-p", "1,x")
    assert "none.txt" in get_error_line("perplexity", path, tmp_path / "none.txt")


def test_help_imports_no_engine():
    result = run_cli("--help", PYTHONPROFILEIMPORTTIME="1")
    assert b"perplexity" in result.stdout
    assert b"numpy" not in result.stderr
    assert b"..." not in result.stdout.partition(b"Commands:")[2]


def test_help_keeps_text_in_square_brackets():
    assert "SYCLONE_DEVICE" in CliRunner().invoke(app, ["run", "--help"]).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    ("redirection", "expected_stderr"),
    [(">/dev/full", "error: [Errno 28] No space left on device\n"), ("<&- >&-", "")],
)
def test_a_full_or_closed_stream_prints_no_traceback(redirection, expected_stderr):
    argv = ["sh", "-c", f'"$0" -m syclone --version {redirection}', sys.executable]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert (result.stderr, result.returncode) == (expected_stderr, bool(expected_stderr))


def test_arguments_that_the_locale_cannot_decode_are_utf_8_or_rejected():
    assert decode_argument("é".encode().decode("ascii", "surrogateescape")) == "é"
    assert "neither UTF-8" in CliRunner().invoke(app, ["run", "m.gguf", "caf\udce9"]).output


def test_the_cache_path_expands_a_tilde(monkeypatch):
    monkeypatch.setenv("SYCLONE_CACHE", "~/kernels")
    assert get_cache_directory() == Path.home() / "kernels"
