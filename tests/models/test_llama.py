"""Tiny Llama models against the NumPy reference."""

from dataclasses import replace

import numpy as np
import pytest
from support.numpy_reference import compute_llama_logits, compute_relative_error
from support.tiny_models import write_llama

import syclone
from syclone.devices.tuning.config import update_tuning
from syclone.kernels.quant.types import WEIGHT_FORMATS

TOKEN_IDS = np.random.default_rng(2).integers(0, 301, 75).tolist()


def assert_logits_close(path, device, tolerance, batch_sizes=(64, 1)):
    """Check the relative error at each batch size, and that the first result is reproducible."""
    expected = compute_llama_logits(path, TOKEN_IDS)
    with syclone.load(path, device, 128, batch_size=64) as model:
        results = []
        for batch_size in batch_sizes:
            results.append(model.logits(TOKEN_IDS, batch_size=batch_size))
            assert compute_relative_error(results[-1], expected) < tolerance
        assert np.array_equal(model.logits(TOKEN_IDS, batch_size=batch_sizes[0]), results[0])


def test_f32_model_matches_the_reference_in_prefill_and_decode(real_device, tmp_path):
    metadata = {"rope.dimension_count": 16, "rope.freq_base": 500.0}
    path = write_llama(
        tmp_path / "m.gguf",
        hidden_size=72,
        head_dim=24,
        intermediate_size=104,
        with_bias=True,
        metadata=metadata,
    )
    assert_logits_close(path, real_device, 2e-3, (64, 4, 1))


def test_quantized_model_matches_the_reference(device, tmp_path):
    assert_logits_close(
        write_llama(tmp_path / "m.gguf", ("Q4_0",), layer_count=1, tie_embeddings=True),
        device,
        3e-2,
    )


@pytest.mark.thorough("sycl:cpu", "vulkan")
def test_every_tensor_type_in_one_file(real_device, tmp_path):
    path = write_llama(
        tmp_path / "m.gguf",
        (*WEIGHT_FORMATS,),
        hidden_size=256,
        head_dim=64,
        intermediate_size=256,
    )
    assert_logits_close(path, real_device, 4e-2)


def test_prefill_without_a_blas_library(real_device, tmp_path):
    builtin_device = real_device.with_matmul("builtin")
    assert_logits_close(
        write_llama(tmp_path / "m.gguf", ("Q4_0",), layer_count=1, tie_embeddings=True),
        builtin_device,
        3e-2,
        (64,),
    )


def test_activations_beyond_the_fp16_range(real_device, tmp_path):
    def amplify_activations(tensors):
        for name in ("blk.0.ffn_up.weight", "token_embd.weight"):
            tensors[name][0].view(np.float32)[:] *= 1e3
        tensors["blk.0.ffn_norm.weight"][0][:] *= 1e2

    assert_logits_close(
        write_llama(tmp_path / "m.gguf", edit_tensors=amplify_activations), real_device, 3e-3
    )


@pytest.mark.thorough("sycl:cpu")
def test_tensors_larger_than_one_allocation_and_one_dequant_chunk(real_device, tmp_path):
    info = replace(real_device.info, max_allocation=400_000)
    tuning = update_tuning(real_device.tuning, gemm={"dequant_chunk_weights": 40_000})
    limited_device = replace(real_device, info=info, tuning=tuning)
    path = write_llama(
        tmp_path / "m.gguf", layer_count=1, hidden_size=256, intermediate_size=264, vocab_size=1001
    )
    token_ids = [1000, 0, 384, 383, *TOKEN_IDS[:28]]
    with syclone.load(path, limited_device, 32, sequences=1) as model:
        for batch_size in (32, 1):
            logits = model.logits(token_ids, batch_size=batch_size)
            assert compute_relative_error(logits, compute_llama_logits(path, token_ids)) < 2e-3


def test_prefill_is_reproducible_after_decode(real_device, tmp_path):
    path = write_llama(tmp_path / "m.gguf", ("Q4_0",), layer_count=1, tie_embeddings=True)
    with syclone.load(path, real_device, 128, batch_size=64) as model:
        expected = model.logits(TOKEN_IDS)
        assert len(list(model.generate(TOKEN_IDS[::-1], 20, ignore_eos=True))) == 20
        assert np.array_equal(model.logits(TOKEN_IDS), expected)
        np.testing.assert_allclose(model.logits(TOKEN_IDS, first=70), expected[70:], atol=0.1)


def remove_tensor(tensors):
    del tensors["blk.1.ffn_up.weight"]


def add_unsupported_tensor(tensors):
    tensors["blk.0.attn_q_norm.weight"] = np.ones(32, np.float32), "F32"


def set_unsupported_type(tensors):
    tensors["output.weight"] = np.zeros((301, 96), np.int8), "I8"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "mamba9"}, "architecture 'mamba9' is not supported"),
        ({"edit_tensors": remove_tensor}, "blk.1.ffn_up.weight is missing"),
        ({"edit_tensors": add_unsupported_tensor}, "blk.0.attn_q_norm.weight is not supported"),
        ({"edit_tensors": set_unsupported_type}, "output.weight has type I8"),
        ({"metadata": {"attention.max_alibi_bias": 8.0}}, "llama.attention.max_alibi_bias"),
        ({"metadata": {"expert_count": 8}}, "llama.expert_count = 8"),
        ({"metadata": {"feed_forward_length": 128}}, r"shape \(96, 160\), where \(96, 128\)"),
        ({"metadata": {"attention.head_count_kv": 3}}, "4 query heads cannot share 3"),
        ({"metadata": {"block_count": 0}}, "llama.block_count is 0"),
        ({"metadata": {"rope.scaling.type": "novel"}}, "rope scaling 'novel'"),
    ],
)
def test_unsupported_file_error_names_the_cause(tmp_path, options, message):
    with pytest.raises(syclone.ModelError, match=rf"m\.gguf: .*{message}"):
        syclone.load(write_llama(tmp_path / "m.gguf", **options))
