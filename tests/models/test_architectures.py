"""A tiny model of each architecture against `transformers`, and prefix reuse in each cache type."""

from itertools import takewhile

import numpy as np
import pytest
from support.devices import require_device
from support.hf_checkpoints import CONTEXT_LENGTH, HF_CONFIGS, TOKEN_IDS
from support.numpy_reference import compute_log_softmax, compute_relative_error

import syclone
from syclone.devices.backends.compile_only import create_compile_only_device, get_collected_launches
from syclone.devices.tuning.config import update_tuning
from syclone.lang.ir import Op, Opcode, walk_statements
from syclone.tools import bench


def load_tiny_model(tiny_model, device, sequences=1, **options):
    return syclone.load(
        tiny_model.path, device, CONTEXT_LENGTH, batch_size=32, sequences=sequences, **options
    )


_ALWAYS_TESTED = ("gemma2", "gpt-oss", "qwen35moe")
_SLOW_TO_COMPILE = pytest.mark.thorough("sycl:cpu", "vulkan")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in _ALWAYS_TESTED else _SLOW_TO_COMPILE)
        for name in HF_CONFIGS
    ],
)
def test_prefill_and_decode_match_transformers(real_device, tiny_checkpoints, name):
    expected = tiny_checkpoints(name).compute_logits(TOKEN_IDS[:96])
    tolerance = 2e-2 if "mxfp4" in name else 4e-3
    with load_tiny_model(tiny_checkpoints(name), real_device) as model:
        for batch_size in (32, 1):
            logits = model.logits(TOKEN_IDS[:96], batch_size=batch_size)
            assert compute_relative_error(logits, expected) < tolerance


def test_default_context_uses_the_short_longrope_factors(tiny_checkpoints):
    phi3 = tiny_checkpoints("phi3-long")
    original_length = phi3.model.config.original_max_position_embeddings
    with syclone.load(phi3.path, "cpu", batch_size=32, sequences=1) as model:
        assert model.ctx_size == original_length < phi3.model.config.max_position_embeddings
        expected = phi3.compute_logits(TOKEN_IDS[:32], context_length=32)
        assert compute_relative_error(model.logits(TOKEN_IDS[:32]), expected) < 4e-3
        with pytest.raises(syclone.ContextLengthError):
            list(model.generate([1] * (original_length + 1), 1))


def test_q8_0_cache_is_half_the_size_with_a_small_error(real_device, tiny_checkpoints):
    gemma = tiny_checkpoints("gemma3")
    expected = gemma.compute_logits(TOKEN_IDS[:96])
    with (
        load_tiny_model(gemma, real_device) as f16_model,
        load_tiny_model(gemma, real_device, cache_type="q8_0") as q8_model,
    ):
        assert q8_model.memory["cache"] == f16_model.memory["cache"] * 17 // 32
        for batch_size in (32, 1):
            logits = q8_model.logits(TOKEN_IDS[:96], batch_size=batch_size)
            assert 2e-3 < compute_relative_error(logits, expected) < 2e-2


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4-e2b"])
@pytest.mark.parametrize("target", ["sm_90", "sm_80", "bmg-g21"])
def test_no_batch_needs_a_new_kernel_or_more_memory_after_warm_up(
    tiny_checkpoints, rng, name, target
):
    device = create_compile_only_device(target)
    with syclone.load(
        tiny_checkpoints(name).path, device, 1024, batch_size=320, sequences=20
    ) as model:
        model.warm_up()
        warm_launches = set(get_collected_launches(device))
        for user_count in (1, 3, 20):
            probabilities = [0.3, 0.3, 0.2, 0.1, 0.05, 0.05]
            lengths = rng.choice([1, 2, 9, 33, 100, 700], user_count, p=probabilities)
            generations = [
                model.generate([0] * length, 1 + i % 5, ignore_eos=True)
                for i, length in enumerate(lengths)
            ]
            for generation in generations:
                list(generation)
            for length in lengths:
                model.embed([0] * length)
    assert set(get_collected_launches(device)) == warm_launches


def test_sliding_window_cache_size_is_independent_of_context_length(tiny_checkpoints):
    cache_sizes = []
    for context_length in (256, 1 << 16):
        with syclone.load(
            tiny_checkpoints("phi3").path, "cpu", context_length, batch_size=32, sequences=1
        ) as model:
            cache_sizes.append(model.memory["cache"])
    assert cache_sizes[0] == cache_sizes[1]


@pytest.mark.parametrize("name", ["gemma4-e2b", "qwen35moe"])
def test_model_split_across_devices_matches_transformers(tiny_checkpoints, name):
    require_device("sycl:cpu")
    expected = tiny_checkpoints(name).compute_logits(TOKEN_IDS[:64])
    with load_tiny_model(tiny_checkpoints(name), "cpu,sycl:cpu") as model:
        assert [placement.device.id for placement in model.shares] == ["sycl:cpu", "cpu"]
        assert compute_relative_error(model.logits(TOKEN_IDS[:64]), expected) < 4e-3


def assert_logprobs_close(tiny_model, prompt, tokens):
    """Compare the logprobs of `tokens` with an uncached reference run. Return all token ids."""
    token_ids = [token.id for token in tokens]
    logprobs = compute_log_softmax(tiny_model.compute_logits(prompt + token_ids))
    expected = logprobs[len(prompt) - 1 + np.arange(len(token_ids)), token_ids]
    np.testing.assert_allclose([token.logprob for token in tokens], expected, atol=0.02)
    return prompt + token_ids


@_SLOW_TO_COMPILE
@pytest.mark.parametrize("name", ["gemma4-e2b", "qwen35moe"])
def test_batched_prompts_run_cache_free_layers_on_their_last_rows(
    real_device, tiny_checkpoints, name
):
    prompts = [
        TOKEN_IDS[start:stop] for start, stop in ((0, 90), (3, 5), (7, 8), (20, 33), (40, 75))
    ]
    with load_tiny_model(tiny_checkpoints(name), real_device, sequences=5) as model:
        generations = [model.generate(prompt, 4, ignore_eos=True, seed=1) for prompt in prompts]
        for prompt, generation in zip(prompts, generations, strict=True):
            assert_logprobs_close(tiny_checkpoints(name), prompt, list(generation))


def list_ops(launch, device):
    return [
        node
        for node in walk_statements(launch.build_ir(device.target).body)
        if isinstance(node, Op)
    ]


@pytest.mark.parametrize(
    ("kernel_name", "min_mma_heads"),
    [("compute_decode_attention_simt", 99), ("compute_decode_attention_mma", 1)],
)
def test_kv_shared_layers_wait_for_the_cache_and_run_one_prompt_row(
    tiny_checkpoints, kernel_name, min_mma_heads
):
    device = create_compile_only_device("sm_90")
    tuning = update_tuning(device.tuning, decode_attention={"mma_min_heads": min_mma_heads})
    device = device.with_tuning(tuning)
    with load_tiny_model(tiny_checkpoints("gemma4-e2b"), device) as model:
        list(model.generate(TOKEN_IDS[:20], 1))
    collected = get_collected_launches(device)
    launches = [launch for launch in collected.values() if launch.kernel.name == kernel_name]
    assert {launch.groups[2] for launch in launches} == {1}
    for launch in launches:
        ops_before_wait = takewhile(
            lambda op: op.opcode is not Opcode.WAIT_FOR_PREVIOUS, list_ops(launch, device)
        )
        # The only access before the wait loads the row's sequence offset and position.
        assert sum("array" in op.attrs for op in ops_before_wait) == 1


def test_matmul_that_reads_routing_early_starts_after_the_router_finishes(tiny_checkpoints):
    device = create_compile_only_device("sm_90")
    with load_tiny_model(tiny_checkpoints("qwen3moe"), device) as model:
        list(model.generate(TOKEN_IDS[:1], 1))
    collected = get_collected_launches(device)
    assert any("ColumnConcatExperts" in key for key in collected)
    preceding_launches = [launch for key, launch in collected.items() if "RowConcatExperts" in key]
    assert preceding_launches
    for launch in preceding_launches:
        opcodes = [op.opcode for op in list_ops(launch, device)]
        assert opcodes.index(Opcode.WAIT_FOR_PREVIOUS) < opcodes.index(Opcode.RELEASE_NEXT)


@pytest.mark.parametrize("name", ["qwen35", "gemma2"])
def test_chat_turns_reuse_their_prefix_even_after_an_edit(real_device, tiny_checkpoints, rng, name):
    def run_turn(history, expected_cached_tokens):
        prompt = history + rng.integers(3, 300, 45).tolist()
        generation = model.generate(prompt, 22, ignore_eos=True, reuse_prefix=True)
        history = assert_logprobs_close(tiny_checkpoints(name), prompt, list(generation))
        assert generation.cached_tokens == expected_cached_tokens
        return history

    with load_tiny_model(tiny_checkpoints(name), real_device, sequences=2) as model:
        first_turn = run_turn([], 0)
        run_turn(run_turn(first_turn, 64), 128)
        run_turn(first_turn, 64)  # A different second prompt, as after an edit.
        run_turn(first_turn[:20], 0)


@pytest.mark.parametrize("name", ["qwen35", "gemma2"])
def test_sequences_stay_isolated_under_cache_pressure(tiny_checkpoints, rng, name):
    shared_prefix = rng.integers(3, 300, 150).tolist()
    with load_tiny_model(tiny_checkpoints(name), "cpu", sequences=2) as model:
        for _ in range(3):
            prompts = [
                shared_prefix[: rng.integers(150)]
                + rng.integers(3, 300, rng.integers(1, 40)).tolist()
                for _ in range(5)
            ]
            generations = [
                model.generate(prompt, 60, ignore_eos=True, reuse_prefix=True) for prompt in prompts
            ]
            tokens = [[] for _ in prompts]
            for i in rng.permutation(np.repeat(range(5), 60)):
                tokens[i].append(next(generations[i]))
            for prompt, completion in zip(prompts, tokens, strict=True):
                assert_logprobs_close(tiny_checkpoints(name), prompt, completion)
        manager = model._engine.scheduler.cache_manager
        for pool in (manager.page_pool, manager.window_pool, manager.state_pool):
            assert pool.free_count == pool.size


@pytest.mark.parametrize("name", ["qwen35", "gemma2"])
@pytest.mark.parametrize("sizes", [(100, 0, 256), (2048, 0, 1024), (0, 900, 1024), (0, 2, 40)])
def test_bench_never_times_a_recomputation_of_the_context_depth(
    tiny_checkpoints, monkeypatch, name, sizes
):
    case, timed_runs = bench.BenchmarkCase(*sizes), []
    with syclone.load(
        tiny_checkpoints(name).path,
        create_compile_only_device("sm_80"),
        **bench.get_load_arguments([case]),
    ) as model:
        generate = model.generate

        def generate_and_record(*args, **options):
            generation = generate(*args, **options)
            if options.get("ignore_eos"):
                timed_runs.append(generation)
            return generation

        monkeypatch.setattr(model, "generate", generate_and_record)
        assert len(bench.measure_throughput(model, case, 2)) == 2
    assert [run.prompt_tokens - run.cached_tokens for run in timed_runs] == [case.n_prompt or 1] * 3
    assert all(0 <= run.cached_tokens - case.n_depth < 32 for run in timed_runs)
