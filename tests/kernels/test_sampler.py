"""The sampler kernels against a sort-based reference in NumPy."""

import numpy as np
import pytest
from support.buffers import GuardedMatrix
from support.numpy_reference import compute_log_softmax

from syclone import Sampling
from syclone.devices import Device
from syclone.kernels.batch import BatchBuffers
from syclone.kernels.constants import MAX_TOP_LOGPROBS
from syclone.kernels.sampling.logits_processors import (
    BITMASK_OFFSET,
    LOGIT_BIAS_DTYPE,
    SAMPLE_DTYPE,
    SAMPLING_RECORD_DTYPE,
    SamplerInputs,
    get_logits_processor_words,
)
from syclone.kernels.sampling.sampler import SamplerWorkspace, launch_sampler
from syclone.lang import f32, i32

VOCAB_SIZE = 2501
HISTORY = [7, 2500, 7, 3, 7, 1200]


def run_sampler(
    device: Device, logits, samplings: list[Sampling], allowed=None, return_top_logprobs=False
):
    """One result for each of `samplings`, all from the same `logits`, mask and token history."""
    row_count, stride = len(samplings), len(HISTORY) + 1
    tokens = device.put(i32, np.tile(np.int32([*HISTORY, -1]), row_count))
    records = np.array(
        [
            sampling.build_record(i * stride, stride - 2, i, i)
            for i, sampling in enumerate(samplings)
        ],
        SAMPLING_RECORD_DTYPE,
    )
    processors = np.full((row_count, get_logits_processor_words(VOCAB_SIZE)), 7, np.int32)
    for processor, sampling in zip(processors, samplings, strict=True):
        processor[: 2 * len(sampling.logit_bias)].view(LOGIT_BIAS_DTYPE)[:] = list(
            sampling.logit_bias.items()
        )
        if allowed is not None:
            bitmask = np.packbits(allowed, bitorder="little")
            processor[BITMASK_OFFSET:].view(np.uint8)[: len(bitmask)], records["masked"] = (
                bitmask,
                1,
            )
    requests = SamplerInputs(device.put(i32, records), device.put(i32, processors))
    results = device.alloc(i32, 2 * row_count)
    top_logprobs = device.alloc(i32, 2 * row_count * MAX_TOP_LOGPROBS)
    scratch = device.alloc(f32, row_count * SamplerWorkspace.get_row_size(device, VOCAB_SIZE))
    rows = GuardedMatrix(device, np.tile(logits, (row_count, 1))).rows
    batch = BatchBuffers(tokens, tokens, tokens)
    device.run(
        *launch_sampler(device, results, scratch, rows, requests, batch, row_count, top_logprobs)
    )
    actual = device.download(results).view(SAMPLE_DTYPE)
    assert (device.download(tokens)[stride - 1 :: stride] == actual["token"]).all()
    if return_top_logprobs:
        return device.download(top_logprobs).view(SAMPLE_DTYPE).reshape(row_count, -1)
    return actual


def compute_probabilities(logits, sampling: Sampling):
    scores = logits.astype(np.float64)
    scores[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
    recent_tokens = HISTORY[max(0, len(HISTORY) - sampling.penalty_window) :]
    counts, penalty = np.bincount(recent_tokens, minlength=VOCAB_SIZE), sampling.repeat_penalty
    scores = np.where(counts, np.where(scores > 0, scores / penalty, scores * penalty), scores)
    counts = np.bincount(HISTORY[sampling.prompt_length :], minlength=VOCAB_SIZE)
    scores -= counts * sampling.frequency_penalty + (counts > 0) * sampling.presence_penalty
    order = np.argsort(-scores)[: sampling.top_k or None]
    p = np.exp(compute_log_softmax(scores[order]))
    order = order[(p.cumsum() - p < max(sampling.top_p, 1e-12)) & (p >= sampling.min_p * p[0])]
    probabilities = np.zeros(VOCAB_SIZE)
    probabilities[order] = np.exp(compute_log_softmax(scores[order] / sampling.temperature))
    return probabilities


@pytest.fixture
def logits(rng):
    values = rng.normal(0, 2.5, VOCAB_SIZE).astype(np.float32)
    values[[7, 2500, 3]] = values.max() + np.float32([0.5, 0.3, -0.4])
    return values


def test_greedy_returns_the_first_argmax_and_its_raw_logprob(device, logits):
    logits[2400] = logits[7]
    samplings = [Sampling(0), Sampling(0, presence_penalty=9.0), Sampling(top_k=1)]
    actual = run_sampler(device, logits, samplings)
    assert actual["token"].tolist() == [7, 2400, 7]
    np.testing.assert_allclose(
        actual["logprob"], compute_log_softmax(logits)[actual["token"]], atol=1e-5
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 3.0, "top_k": 5},
        {"temperature": 2.0, "top_p": 0.5},
        {"temperature": 5.0, "top_k": 12, "top_p": 0.7},
        {"temperature": 4.0, "min_p": 0.2},
        {"top_p": 0.0},
        {"min_p": 1.0},
        {"top_k": 8, "logit_bias": {7: -100, 2499: 9.0, 0: 8.0}, "repeat_penalty": 1.2},
        {"top_k": 6, "repeat_penalty": 1.1, "frequency_penalty": 0.3, "penalty_window": 4},
        {"top_k": 6, "frequency_penalty": 1.0, "presence_penalty": 1.0, "prompt_length": 3},
        {"top_k": 6, "repeat_penalty": 1.3, "presence_penalty": 2.0, "prompt_length": 5},
    ],
    ids=str,
)
@pytest.mark.thorough("ponte-vecchio", "turing", "cdna")
def test_samples_follow_the_filtered_distribution(device, logits, options):
    sampling = Sampling(**{"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0} | options)
    expected = 600 * compute_probabilities(logits, sampling)
    tokens = run_sampler(device, logits, [sampling] * 600)["token"]
    counts = np.bincount(tokens, minlength=VOCAB_SIZE)
    assert not counts[expected == 0].any()
    frequent = expected > 8
    assert (abs(counts - expected)[frequent] <= 4 * np.sqrt(expected[frequent])).all()
    assert counts[expected > 15].all()


def test_uniform_masked_and_non_finite_logits_yield_a_valid_token(device, logits):
    samplings = [Sampling(seed=i) for i in range(4)]
    assert len(set(run_sampler(device, np.zeros(VOCAB_SIZE), samplings)["token"])) == 4
    masked = np.where(np.arange(VOCAB_SIZE) == 99, -5, -np.inf)
    assert run_sampler(device, masked, samplings).tolist() == [(99, 0.0)] * 4
    for non_finite in (np.nan, np.inf):
        logits[5] = non_finite
        actual = run_sampler(device, logits, samplings)
        assert np.isnan(actual["logprob"]).all()
        assert ((actual["token"] >= 0) & (actual["token"] < VOCAB_SIZE)).all()


@pytest.mark.parametrize("allowed_count", [1, 3, 900])
def test_mask_applies_before_the_filters_and_not_to_logprobs(device, logits, rng, allowed_count):
    allowed_tokens = [2495, *rng.choice(2400, allowed_count - 1, replace=False)]
    allowed = np.isin(np.arange(VOCAB_SIZE), allowed_tokens)
    sampling = Sampling(3.0, top_k=5, top_p=1.0, min_p=0.0, logit_bias={2500: 100})
    expected = 600 * compute_probabilities(np.where(allowed, logits, -1e30), sampling)
    actual = run_sampler(device, logits, [sampling] * 600, allowed)
    counts = np.bincount(actual["token"], minlength=VOCAB_SIZE)
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all()
    np.testing.assert_allclose(
        actual["logprob"], compute_log_softmax(logits)[actual["token"]], atol=1e-4
    )


def test_top_logprobs_are_sorted_and_use_the_raw_logits(device, logits):
    logits[[2400, 1, 2]] = logits[3]
    samplings = [Sampling(top_logprobs=n, logit_bias={7: -50}) for n in (MAX_TOP_LOGPROBS, 0, 3)]
    order = np.argsort(-logits, kind="stable")
    top_logprobs = run_sampler(device, logits, samplings, return_top_logprobs=True)
    for actual, n in zip(top_logprobs, (20, 0, 3), strict=True):
        assert actual["token"].tolist() == [*order[:n], *[0] * (MAX_TOP_LOGPROBS - n)]
        np.testing.assert_allclose(
            actual["logprob"][:n], compute_log_softmax(logits)[order[:n]], atol=1e-5
        )
