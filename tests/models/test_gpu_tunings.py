"""End-to-end tests with the tuning and the hardware limits of each entry in the GPU table."""

import numpy as np
import pytest
from support.emulated_devices import GPU_TABLE_ROWS, create_emulated_device
from support.numpy_reference import (
    compute_kl_divergence,
    compute_llama_logits,
    compute_relative_error,
)
from support.real_model import MODEL_ID
from support.tiny_models import write_llama

import syclone
from syclone.devices.tuning.config import update_tuning
from syclone.loader.convert import convert_model

TOKEN_IDS = np.random.default_rng(2).integers(0, 301, 41).tolist()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The path of a one-layer model, and its reference logits for `TOKEN_IDS`."""
    path = tmp_path_factory.mktemp("tunings") / "m.gguf"
    return write_llama(
        path, ("Q4_0",), layer_count=1, tie_embeddings=True, intermediate_size=96
    ), compute_llama_logits(path, TOKEN_IDS)


@pytest.fixture(scope="session")
def real_model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("tunings") / "smol.gguf"
    convert_model(MODEL_ID, path, "q8_0")
    return path


def test_tiny_model_matches_the_reference_at_batch_sizes_8_and_1(table_row, tiny_model):
    path, expected = tiny_model
    with syclone.load(path, table_row, 64, batch_size=8) as model:
        assert compute_relative_error(model.logits(TOKEN_IDS), expected) < 3e-2


@pytest.mark.thorough
def test_real_model_matches_the_reference_and_generates(table_row, real_model_path):
    entry = next(
        entry for entry in GPU_TABLE_ROWS.values() if entry.tuning == table_row.default_tuning
    )
    device = create_emulated_device(table_row.info, entry, optimize_all=True)
    # Emulated MMA units would take minutes for the full prompt.
    device = device.with_tuning(update_tuning(device.tuning, gemm={"blas_min_tokens": 17}))
    with syclone.load(real_model_path, device, 64) as model:
        token_ids = model.template.encode_messages(
            [{"role": "user", "content": "What is the capital of France?"}]
        )
        expected = compute_llama_logits(real_model_path, token_ids, np.float32)
        assert compute_kl_divergence(expected, model.logits(token_ids)) < 1e-3
        # A small batch uses the builtin matmul, which may quantize activations to int8.
        assert compute_kl_divergence(expected[:8], model.logits(token_ids[:8])) < 2e-2
        completion = "".join(token.text for token in model.generate(token_ids, 7, temperature=0))
    assert completion == "The capital of France is Paris."
