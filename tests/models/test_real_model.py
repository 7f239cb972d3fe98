"""A real chat model. These tests download it once, to the Hugging Face cache."""

import functools

import pytest
from support.real_model import MODEL_ID, QUANT_MIXES, AccuracyReference, quantize_model

import syclone

pytestmark = pytest.mark.slow_on_emulated_gpu

_SLOW_ON_CPU = pytest.mark.thorough("cpu")


@pytest.fixture(scope="module")
def accuracy_baselines(tmp_path_factory):
    """A cached function from a mix to its `AccuracyReference` and llama.cpp's KL divergences."""
    pytest.importorskip("llama_cpp")
    directory = tmp_path_factory.mktemp("smol")

    @functools.cache
    def measure_baseline(mix):
        reference = AccuracyReference(quantize_model(mix, directory))
        return reference, reference.measure_llama_cpp()

    return measure_baseline


@pytest.mark.parametrize(
    "mix", [pytest.param(mix, marks=() if mix == "Q4_K_M" else _SLOW_ON_CPU) for mix in QUANT_MIXES]
)
@pytest.mark.thorough("sycl:cpu")
def test_kl_divergence_is_comparable_to_llama_cpp(real_device, accuracy_baselines, mix):
    reference, llama_cpp_divergences = accuracy_baselines(mix)
    with syclone.load(reference.path, real_device, 512) as model:
        divergences = reference.measure_model(model)
    for actual, baseline in zip(divergences, llama_cpp_divergences, strict=True):
        assert actual <= 1.25 * baseline


def test_model_loaded_by_hub_id_replies_and_stops(real_device):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with syclone.load(MODEL_ID, real_device, 256) as model:
        reply = model.chat(messages, temperature=0)
    assert (reply.content, reply.finish_reason) == ("The capital of France is Paris.", "stop")
