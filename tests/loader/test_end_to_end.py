"""End-to-end checks for model file bugs that users of other engines have reported."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from support.model_files import write_json

import syclone
from syclone.loader.convert import convert_model

pytestmark = pytest.mark.xdist_group("families")

GENERATE_SCRIPT = """
import sys, syclone
assert syclone.__file__.startswith(sys.prefix)
with syclone.load(sys.argv[1], "cpu") as model:
    print(*(token.id for token in model.generate([1], 8, temperature=0)))
"""


@pytest.fixture(scope="module")
def greedy_ids(tiny_checkpoints):
    """The tokens that the tiny Llama generates greedily after BOS."""
    ids = [1]
    for _ in range(8):
        ids.append(int(tiny_checkpoints("llama").compute_logits(ids)[-1].argmax()))
    return ids[1:]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux resource limits")
def test_mutated_models_load_or_are_rejected_within_memory_and_time_limits(
    tiny_checkpoints, tmp_path
):
    names = ["llama-yarn", "phi3-long", "gemma4-e2b", "gemma4-moe", "gpt-oss-mxfp4", "qwen35moe"]
    paths = [shutil.copy(tiny_checkpoints(name).path, tmp_path) for name in names]
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), *paths]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    assert result.returncode == 0, result.stderr
    assert min(map(int, result.stdout.split())) > 20


def test_end_of_turn_token_other_than_eos_stops_generation(tiny_checkpoints, greedy_ids, tmp_path):
    directory = shutil.copytree(tiny_checkpoints("llama").checkpoint, tmp_path / "m")
    write_json(directory / "generation_config.json", {"eos_token_id": [2, greedy_ids[3]]})
    convert_model(directory, tmp_path / "m.gguf", "f32")
    with syclone.load(tmp_path / "m.gguf", "cpu") as model:
        completion = model.generate([1], 8, temperature=0)
        assert [token.id for token in completion] == greedy_ids[:3]
        assert (completion.finish_reason, model.tokenizer.eos_id) == ("stop", 2)


def test_model_and_environment_paths_may_have_spaces_and_non_ascii_characters(
    tiny_checkpoints, greedy_ids, tmp_path
):
    environment = tmp_path / "Program Files (x86)" / "Абв 田中"
    venv.create(environment, symlinks=os.name != "nt")
    scheme = sysconfig.get_paths("venv", {"base": environment, "platbase": environment})
    packages = Path(scheme["purelib"])
    shutil.copytree(Path(syclone.__file__).parent, packages / "syclone")
    (packages / "others.pth").write_text("\n".join(site.getsitepackages()))
    python, model = (
        Path(scheme["scripts"], "python"),
        shutil.copy(tiny_checkpoints("llama").path, environment),
    )
    result = subprocess.run(
        [python, "-I", "-c", GENERATE_SCRIPT, model], capture_output=True, cwd=environment
    )
    assert list(map(int, result.stdout.split())) == greedy_ids, result.stderr
