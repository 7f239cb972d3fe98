"""The Python API on a tiny model: generation, batching and prefix caching."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support.numpy_reference import (
    compute_llama_logits,
    compute_log_softmax,
    compute_relative_error,
)
from support.tiny_models import write_llama

import syclone
from syclone.errors import ContextLengthError

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("tiny_model") / "m.gguf")


@pytest.fixture
def model(path, real_device):
    with syclone.load(path, real_device, 160, batch_size=32, sequences=3) as model:
        yield model


def get_ids(tokens):
    return [token.id for token in tokens]


def assert_greedy(path, prompt, tokens):
    """Assert that each token is the reference's argmax, within rounding, with the same logprob."""
    expected = compute_log_softmax(
        compute_llama_logits(path, prompt + get_ids(tokens))[len(prompt) - 1 : -1]
    )
    chosen = expected[np.arange(len(tokens)), get_ids(tokens)]
    np.testing.assert_allclose(chosen, expected.max(axis=1), atol=0.02)
    np.testing.assert_allclose([token.logprob for token in tokens], chosen, atol=0.02)


def test_greedy_tokens_follow_the_reference_to_the_end_of_the_context(model, path, rng):
    prompt = rng.integers(0, 301, 70).tolist()
    generation = model.generate(prompt, **GREEDY)
    tokens = list(generation)
    assert (len(tokens), generation.finish_reason) == (91, "length")
    assert_greedy(path, prompt, tokens)


def test_sampling_is_reproducible_only_with_a_seed(model):
    def sample_ids(**options):
        return get_ids(model.generate("a", 30, temperature=1.0, ignore_eos=True, **options))

    assert sample_ids(seed=5) == sample_ids(seed=5) != sample_ids(seed=6)
    assert sample_ids() != sample_ids()


def test_a_penalty_sees_tokens_that_have_not_reached_the_host(model):
    outputs = get_ids(model.generate([1], 100, presence_penalty=100, **GREEDY))
    assert len(set(outputs)) == 100


def test_the_end_of_turn_token_stops_generation_and_is_not_yielded(model):
    options = {"temperature": 0, "presence_penalty": 100}
    for first in range(3, 30):
        all_ids = get_ids(model.generate([first], 150, ignore_eos=True, **options))
        if 2 in all_ids:
            generation = model.generate([first], 150, **options)
            assert (get_ids(generation), generation.finish_reason) == (
                all_ids[: all_ids.index(2)],
                "stop",
            )
            return
    pytest.fail("no prompt led to the end-of-turn token")


def test_streamed_text_equals_the_decoded_bytes(model):
    for seed in range(5):
        tokens = list(model.generate("a", 40, temperature=2.0, seed=seed, ignore_eos=True))
        data = b"".join(model.tokenizer.get_piece(token.id) for token in tokens)
        assert "".join(token.text for token in tokens) == data.decode(errors="replace")


@pytest.mark.parametrize("reuse_prefix", [False, True])
@pytest.mark.thorough("vulkan")
def test_generations_that_overflow_the_cache_all_finish_correctly(model, path, rng, reuse_prefix):
    common = rng.integers(0, 301, 40).tolist()
    prompts = [common[:n] + rng.integers(0, 301, 9).tolist() for n in (40, 0, 35, 40, 3)]
    generations = [
        model.generate(prompt, 60, reuse_prefix=reuse_prefix, **GREEDY) for prompt in prompts
    ]
    outputs = [[] for _ in prompts]
    while unfinished := [i for i, tokens in enumerate(outputs) if len(tokens) < 60]:
        i = rng.choice(unfinished)
        outputs[i].append(next(generations[i]))
        if rng.random() < 0.01:
            assert model.logits(common * 4).shape == (160, 301)
    for prompt, tokens in zip(prompts, outputs, strict=True):
        assert_greedy(path, prompt, tokens)


def test_threads_share_a_model(model, path):
    prompts = [[1, i] for i in range(10, 16)]
    with ThreadPoolExecutor(6) as pool:
        outputs = pool.map(lambda prompt: list(model.generate(prompt, 40, **GREEDY)), prompts)
    for prompt, tokens in zip(prompts, outputs, strict=True):
        assert_greedy(path, prompt, tokens)


def test_only_the_matching_prefix_is_reused(model, path, rng):
    first = rng.integers(0, 301, 100).tolist()
    list(model.generate(first, 1, reuse_prefix=True))
    for prompt, cached_count in ((first[:96], 64), ([*first[:50], 0, *first[51:]], 32)):
        generation = model.generate(prompt, 5, reuse_prefix=True, **GREEDY)
        assert_greedy(path, prompt, list(generation))
        assert generation.cached_tokens == cached_count


def test_a_dropped_generation_frees_its_pages(model):
    kept, dropped = (model.generate([1] * 40, **GREEDY) for _ in range(2))
    next(kept), next(dropped)
    kept.close()
    del dropped
    gc.collect()
    assert (list(kept), kept.finish_reason) == ([], "cancelled")
    list(model.generate([1], 1))
    assert model._engine.scheduler.cache_manager.page_pool.free_count == 5


def test_streamed_chat_equals_the_reply(model):
    messages = [{"role": "user", "content": "w1"}]
    reply = model.chat(messages, max_tokens=12, seed=3)
    stream = model.chat(messages, max_tokens=12, seed=3, stream=True)
    assert "".join(token.text for token in stream) == str(reply)
    assert reply.prompt_tokens == len(model.template.encode_messages(messages))


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([5] * 161, {}, "161 tokens exceeds the context length of 160"),
        ([], {}, "empty"),
        ([301], {}, "token id must be from 0 to 300"),
        ([-1], {}, "token id"),
        ([1.5], {}, "text or token ids"),
        (b"a", {}, "not bytes"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p must be from 0 to 1"),
        ("a", {"top_k": 2.5}, "top_k must be an integer"),
        ("a", {"temprature": 1}, "unknown option temprature"),
    ],
)
def test_invalid_input_is_rejected_immediately(model, prompt, options, message):
    with pytest.raises(syclone.InputError, match=message):
        model.generate(prompt, **options)


def test_a_prompt_that_exceeds_the_context_raises_context_length_error(model):
    for method in (model.generate, model.logits, model.embed):
        with pytest.raises(ContextLengthError):
            method([5] * 161)


def test_logits_are_batched_with_running_generations(model, path, rng):
    generation = model.generate([1, 5], 9, **GREEDY)
    prompt = rng.integers(0, 301, 70).tolist()
    logits = model.logits(prompt, first=13, batch_size=5)
    assert compute_relative_error(logits, compute_llama_logits(path, prompt)[13:]) < 3e-3
    tokens = generation.poll_tokens()
    assert generation.finish_reason == "length"
    assert_greedy(path, [1, 5], tokens)


def test_one_batch_serves_logits_an_embedding_and_a_grammar(model, path, rng):
    prompt = rng.integers(0, 301, 9).tolist()
    options = {"grammar": "root ::= [a-m]{4}", **GREEDY}
    expected_embedding, expected_ids = model.embed(prompt), get_ids(model.generate([1], **options))
    generation, embedding = model.generate([1], **options), model.start_embedding(prompt)
    assert compute_relative_error(model.logits(prompt), compute_llama_logits(path, prompt)) < 3e-3
    np.testing.assert_allclose(embedding.wait_for_result(), expected_embedding, atol=2e-3)
    assert get_ids(generation) == expected_ids


def test_logits_are_recomputed_after_a_preemption(model, path, rng):
    # The two requests fill all five pages, and the older one needs another after four tokens.
    generation = model.generate([1] * 29, 9, **GREEDY)
    prompt = rng.integers(0, 301, 128).tolist()
    logits = model.logits(prompt, first=3, batch_size=8)
    assert compute_relative_error(logits, compute_llama_logits(path, prompt)[3:]) < 3e-3
    assert_greedy(path, [1] * 29, list(generation))


def test_zero_max_tokens_and_a_closed_model(model):
    assert list(model.generate("a", 0)) == []
    generation = model.generate("a")
    model.close()
    for call in (lambda: next(generation), lambda: model.logits([1])):
        with pytest.raises(syclone.Error, match="closed"):
            call()


@pytest.mark.parametrize("ending", ["partly read", "failed"])
def test_closing_frees_the_memory_however_the_last_generation_ended(path, ending):
    def raise_input_error():
        raise syclone.InputError("no token is allowed")

    model = syclone.load(path, "cpu", 160, batch_size=32, sequences=3)
    memory_plan = weakref.ref(model._engine._executor.runners[0].memory_plan)
    gc.disable()
    try:
        generation = model.generate([1], **GREEDY)
        next(generation)
        if ending == "failed":
            constraint = SimpleNamespace(
                compute_mask=raise_input_error, accept_token=lambda _: False
            )
            generation._request.constraint = constraint
            with pytest.raises(syclone.InputError, match="no token is allowed"):
                list(generation)
        model.close()
        assert memory_plan() is None
    finally:
        gc.enable()


def test_a_generation_resumes_after_ctrl_c_during_logits(path):
    def raise_interrupt():
        raise KeyboardInterrupt

    with syclone.load(path, "cpu", 160, batch_size=32, sequences=3) as model:
        generation = model.generate([1], 9, **GREEDY)
        first, in_flight = next(generation), model._engine._in_flight
        in_flight[0] = in_flight[0]._replace(wait_for_samples=raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.logits([1])
        tokens = [first, *generation]
    assert len(tokens) == 9
    assert_greedy(path, [1], tokens)


def test_a_closed_embedding_returns_no_partial_result(path):
    with syclone.load(path, "cpu", 160, batch_size=32, sequences=3) as model:
        embedding = model.start_embedding(range(150))
        model.run_step(), model.run_step()
        embedding.close()
        with pytest.raises(syclone.Error, match="closed before it finished"):
            embedding.wait_for_result()


def test_corrupt_weights_raise_an_error_and_yield_no_text(real_device, tmp_path):
    def corrupt_weights(tensors):
        tensors["blk.1.ffn_down.weight"][0].view(np.float32)[0, 0] = np.nan

    model = syclone.load(
        write_llama(tmp_path / "m.gguf", edit_tensors=corrupt_weights), real_device, 64
    )
    with model, pytest.raises(syclone.Error, match="logits are NaN"):
        next(model.generate([1]))


def test_a_grammar_selects_the_best_allowed_token_in_a_mixed_batch(model, path):
    letters = np.arange(3 + ord("a"), 3 + ord("n"))
    unconstrained = model.generate([1, 5], 60, **GREEDY)
    constrained = [
        model.generate([1, i] * 20, grammar="root ::= [a-m]{50}", **GREEDY) for i in (6, 7)
    ]
    outputs = list(zip(unconstrained, *constrained, strict=False))
    assert_greedy(path, [1, 5], [tokens[0] for tokens in outputs])
    for column, i in enumerate((6, 7), 1):
        chosen = [tokens[column].id for tokens in outputs]
        logits = compute_llama_logits(path, [1, i] * 20 + chosen)[39:-1]
        assert len(chosen) == 50 and np.isin(chosen, letters).all()
        np.testing.assert_allclose(logits[range(50), chosen], logits[:, letters].max(1), atol=0.02)


@pytest.mark.parametrize(("pooling", "rows"), [(1, slice(None)), (2, [0]), (3, [-1])])
def test_an_embedding_is_the_pooled_state_after_the_final_norm(
    real_device, tmp_path, pooling, rows
):
    def set_identity_lm_head(tensors):
        tensors["output.weight"][0].view(np.float32)[:] = np.eye(301, 96)

    path = write_llama(
        tmp_path / "m.gguf", edit_tensors=set_identity_lm_head, metadata={"pooling_type": pooling}
    )
    prompt = list(range(70))
    expected = compute_llama_logits(path, prompt)[rows, :96].mean(0)
    with syclone.load(path, real_device, 160, batch_size=32, sequences=3) as model:
        concurrent_generation = model.generate([1], 9, **GREEDY)
        next(concurrent_generation)
        actual = model.embed(prompt)
    np.testing.assert_allclose(actual, expected / np.linalg.norm(expected), atol=2e-3)
