"""The full-size models with random weights that the benchmarks time."""

import math
import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.gguf_generator import (
    MODEL_SHAPES,
    NINE_MIX_TYPES,
    iterate_tensors,
    iterate_typed_tensors,
    write_random_model,
)
from support.model_files import load_llama_cpp

from syclone.formats.gguf.file import GGUFFile

ROOT = Path(__file__).parents[2]


def shrink_shape(name):
    """Return a model's shape at a small size. Expert row lengths are not multiples of 256."""
    shape = MODEL_SHAPES[name]
    head_dim = 64 if shape.architecture in ("qwen2", "phi3") else shape.head_dim
    return replace(
        shape,
        hidden_size=256,
        head_count=4,
        kv_head_count=2,
        head_dim=head_dim,
        intermediate_size=512,
        vocab_size=300,
        expert_count=min(shape.expert_count, 9),
        expert_intermediate_size=32,
    )


@pytest.mark.parametrize(
    "name, billions",
    {
        "llama2-7b": 6.74,
        "llama3-8b": 8.03,
        "qwen3-30b-a3b": 30.53,
        "gemma3-4b": 3.88,
        "gemma4-e4b": 7.52,
        "gemma4-26b-a4b": 25.23,
        "gpt-oss-20b": 20.91,
        "qwen35-9b": 8.95,
        "qwen35-35b-a3b": 34.66,
    }.items(),
)
def test_parameter_count_matches_the_published_model(name, billions):
    count = sum(math.prod(dims) for _, dims in iterate_tensors(MODEL_SHAPES[name]))
    assert round(count / 1e9, 2) == billions


@pytest.mark.parametrize(
    "name, mix",
    [
        ("qwen2-1.5b", "Q4_0"),
        ("gemma2-2b", "Q5_K_M"),
        ("phi3-3b", "Q8_0"),
        ("llama3-8b", "NINE"),
        ("qwen3-30b-a3b", "IQ4_XS"),
        ("gemma3-4b", "Q6_K"),
        ("gemma4-e4b", "Q4_0"),
        ("gemma4-26b-a4b", "Q5_K_M"),
        ("gpt-oss-20b", "MXFP4_MOE"),
        ("qwen35-9b", "Q4_0"),
        ("qwen35-35b-a3b", "Q4_K_M"),
    ],
)
def test_llama_cpp_logits_have_a_typical_magnitude(tmp_path, name, mix):
    path = tmp_path / "m.gguf"
    write_random_model(shrink_shape(name), mix, path, layer_count=8)
    model = load_llama_cpp(path, n_ctx=32, logits_all=True)
    model.eval([1, 270, 280, 290])
    assert 0.5 < np.std(model.scores[:4]) < 3
    if mix == "NINE":
        with GGUFFile(path) as file:
            assert {tensor.type for tensor in file.tensors.values()} == {"F32", *NINE_MIX_TYPES}
            types = {file.tensors[f"blk.0.attn_{part}.weight"].type for part in "qkv"}
        assert len(types) == 3


def test_shapes_and_mixes_match_the_shared_generator():
    path = ROOT.parent / "shared" / "tools" / "shaped_gguf.py"
    if not path.exists():
        pytest.skip(f"{path} does not exist")
    shared = SimpleNamespace(**runpy.run_path(str(path)))
    for name, shape in shared.SHAPES.items():
        for mix in shared.MIXES:
            expected = {(*t, shared.tensor_type(shape, mix, *t)) for t in shared.tensors(shape)}
            assert set(iterate_typed_tensors(MODEL_SHAPES[name], mix)) == expected
