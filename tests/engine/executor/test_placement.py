"""Memory estimates and limits, splitting over devices, and device failures."""

import gc
import threading
from dataclasses import replace

import gguf
import numpy as np
import psutil
import pytest
from support.devices import override_runtime
from support.fake_host import DISCRETE, FakeHost
from support.numpy_reference import compute_llama_logits, compute_relative_error
from support.tiny_models import add_vocabulary, write_llama

import syclone
from syclone.devices import open_device
from syclone.devices.memory_budget import RESERVED_BYTES

IDS = np.random.default_rng(2).integers(0, 301, 40).tolist()
MIB = 1 << 20


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("placement") / "m.gguf"
    return write_llama(path, layer_count=4, metadata={"context_length": 32768})


@pytest.fixture
def cpu():
    return open_device("cpu")


def make_fake_gpu(device, available_bytes, **info):
    """Return a copy of `device` that reports as a discrete GPU with `available_bytes` free."""
    device = replace(
        device, info=replace(device.info, id="gpu", kind="discrete", memory=1 << 30, **info)
    )
    return override_runtime(device, get_free_bytes=lambda: RESERVED_BYTES + available_bytes)


def measure_memory(path, device, ctx_size):
    with syclone.load(path, device, ctx_size) as model:
        return sum(model.memory.values())


def get_layer_counts(model):
    return [(placement.device.id, len(placement.layers)) for placement in model.shares]


def generate_concurrently(model):
    """Run three requests at once. Their penalties read earlier tokens on the sampling device."""
    options = {"temperature": 0, "repeat_penalty": 1.5, "ignore_eos": True}
    generations = [model.generate(IDS[:size], 12, **options) for size in (40, 3, 31)]
    return [[token.id for token in generation] for generation in generations]


def raise_query_error():
    raise syclone.DeviceError("no such query")


@pytest.mark.parametrize(
    "query", [raise_query_error, lambda: None, int, lambda: 1 << 30, lambda: 1 << 50]
)
def test_an_invalid_free_memory_query_is_ignored(cpu, path, query):
    device = override_runtime(make_fake_gpu(cpu, 0), get_free_bytes=query)
    with syclone.load(path, device) as model:
        assert model.ctx_size == 8192
    with pytest.raises(syclone.DeviceError, match=r"704\.0 MiB is available"):
        syclone.load(path, device, 1 << 20)


@pytest.mark.parametrize("ctx_size", [4096, 512])
def test_the_context_shrinks_to_fit(cpu, path, caplog, ctx_size):
    with syclone.load(path, make_fake_gpu(cpu, measure_memory(path, cpu, ctx_size))) as model:
        assert model.ctx_size == ctx_size
    assert caplog.messages == [f"the context is reduced to {ctx_size} tokens to fit in memory"]


def test_a_cache_never_exceeds_the_allocation_limit(cpu, path):
    device = make_fake_gpu(cpu, 500 * MIB, max_allocation=MIB)
    with syclone.load(path, device) as model:
        assert model.ctx_size == 4096
    with pytest.raises(
        syclone.DeviceError, match=r"2\.0 MiB in one allocation, but the limit is 1\.0 MiB"
    ):
        syclone.load(path, device, 8192)


def test_a_model_that_does_not_fit_is_rejected_before_any_allocation(cpu, path):
    device = make_fake_gpu(cpu, measure_memory(path, cpu, 1024) - 1)
    device = override_runtime(device, allocate_memory=None)
    message = (
        r"gpu needs .* MiB for 4 layers \(.* of weights, 1\.0 MiB of cache, .*\), but .* avail"
    )
    with pytest.raises(syclone.DeviceError, match=message):
        syclone.load(path, device, 1024)


def test_a_model_split_with_the_cpu(real_device, cpu, path):
    if (name := real_device.info.id) == "cpu":
        pytest.skip("needs a second device")
    with syclone.load(path, f"{name},cpu", 128, gpu_layers=2) as model:
        assert get_layer_counts(model) == [("cpu", 2), (name, 2)] and model.device.id == name
        assert compute_relative_error(model.logits(IDS), compute_llama_logits(path, IDS)) < 3e-3
        options = {"temperature": 0, "ignore_eos": True}
        tokens = list(model.generate(IDS, 6, **options))
    logits = compute_llama_logits(path, IDS + [token.id for token in tokens])[len(IDS) - 1 :]
    assert all(row.max() - row[token.id] < 0.02 for row, token in zip(logits, tokens, strict=False))


@pytest.mark.parametrize(
    ("gpu_layers", "expected"),
    [(0, [("cpu", 4)]), (1, [("cpu", 3), ("gpu", 1)]), (99, [("gpu", 4)])],
)
def test_gpu_layers_do_not_change_the_output(cpu, path, gpu_layers, expected):
    with syclone.load(path, cpu, 128, batch_size=32) as unsplit:
        expected_ids = generate_concurrently(unsplit)
    gpu = make_fake_gpu(cpu, 100 * MIB)
    with syclone.load(path, gpu, 128, batch_size=32, gpu_layers=gpu_layers) as model:
        assert get_layer_counts(model) == expected and generate_concurrently(model) == expected_ids


@pytest.mark.parametrize(
    ("available_mib", "options", "expected"),
    [
        ([99, 99], {}, "fake:0 4"),
        ([22, 22], {}, "fake:1 2 fake:0 2"),
        ([14, 0, 14], {}, "cpu 2 fake:2 1 fake:0 1"),
        ([14, 99], {"gpu_layers": 3}, "cpu 1 fake:1 2 fake:0 1"),
        ([99, 99], {"device": "fake:1,fake:0,cpu"}, "cpu 1 fake:0 1 fake:1 2"),
    ],
)
def test_layers_are_placed_where_memory_is_available(
    tmp_path, path, available_mib, options, expected
):
    # One layer's KV cache is 8 MiB. The fake GPUs do not report their free memory.
    gpus = [DISCRETE | {"memory": (RESERVED_BYTES + mib * MIB) * 16 // 15} for mib in available_mib]
    source = f"""
import sys, syclone
def load_model(**options):
    return syclone.load(sys.argv[1], ctx_size=32768, **options)
model = load_model(**{options})
print(*(f"{{p.device.id}} {{len(p.layers)}}" for p in model.shares))
assert (model.logits({IDS}) == load_model(device="cpu").logits({IDS})).all()
"""
    result = FakeHost(tmp_path, gpus=gpus).run_script(source, path)
    assert (result.returncode, result.stdout) == (0, expected), result.stderr
    assert ("does not fit fake:0" in result.stderr) == (available_mib[0] < 99 and not options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpu,cpu"}, "names a device twice"),
        ({"device": "auto,cpu"}, "not a list of"),
        ({"device": "cpu,"}, "not a list of"),
        ({"gpu_layers": -1}, "gpu_layers must be at least 0"),
        ({"threads": 0}, "threads must be from 1"),
    ],
)
def test_invalid_options_are_rejected(path, options, message):
    with pytest.raises(syclone.InputError, match=message):
        syclone.load(path, **options)


def test_threads_is_passed_to_the_cpu_backend(path):
    with syclone.load(path, "cpu", 32, threads=1) as model:
        assert model.device.compute_unit_count == 1


@pytest.mark.slow_on_emulated_gpu
def test_prefill_stays_within_the_estimate(real_device, tmp_path):
    if real_device.info.id == "sycl:cpu":
        pytest.skip("too slow")
    keys = {"context_length": 32768}
    path = write_llama(
        tmp_path / "m.gguf", layer_count=1, head_count=1, kv_head_count=1, metadata=keys
    )
    allocate, sizes = real_device.runtime.allocate_memory, []
    device = override_runtime(real_device, allocate_memory=lambda n: sizes.append(n) or allocate(n))
    with syclone.load(path, device, 32768) as model:
        estimate = sum(model.memory.values())
        assert estimate <= sum(sizes) < estimate + 17 * MIB  # A 16 MiB staging buffer.
        sizes.clear()
        usage = []
        for count in (1024, 8192, 32768):
            assert len(list(model.generate([5] * count, 1, ignore_eos=True))) == 1
            usage.append((psutil.Process().memory_info().rss, get_used_device_bytes(device)))
    assert not sizes
    assert (np.ptp(usage, axis=0) < estimate + 32 * MIB).all()


def get_used_device_bytes(device):
    return 0 if device.info.has_unified_memory else device.info.memory - device.get_free_bytes()


@pytest.mark.slow_on_emulated_gpu
def test_memory_stays_flat_over_twenty_loads(real_device, path):
    if real_device.info.id == "sycl:cpu":
        pytest.skip("too slow")
    usage, closed = [], []
    gc.disable()  # Closing must free the memory by itself.
    try:
        for _ in range(21):
            with syclone.load(path, real_device, 1024) as model:
                assert len(list(model.generate(IDS * 25, 2, ignore_eos=True))) == 2
            closed.append(model)
            usage.append((psutil.Process().memory_info().rss, get_used_device_bytes(real_device)))
    finally:
        gc.enable()
    assert (np.subtract(usage[-1], usage[2]) < 4 * sum(model.memory.values())).all()


def test_a_tensor_of_more_than_four_gibibytes(real_device, tmp_path):
    free = min(psutil.virtual_memory().available, real_device.get_free_bytes() or 0)
    if free < 10 << 30:
        pytest.skip("needs 10 GiB that are known to be free")
    hidden_size, vocab_size = 4096, (1 << 18) + 8
    rng = np.random.default_rng(0)
    nonzero_rows = {
        row: rng.standard_normal(hidden_size, np.float32) for row in (0, 1 << 17, vocab_size - 1)
    }
    write_sparse_llama(tmp_path / "m.gguf", vocab_size, hidden_size, nonzero_rows)
    with syclone.load(tmp_path / "m.gguf", real_device, 32, sequences=1) as model:
        logits = model.logits([vocab_size - 1, 0], batch_size=1)
    for token, actual in zip((vocab_size - 1, 0), logits, strict=True):
        expected, x = np.zeros(vocab_size), nonzero_rows[token]
        expected[list(nonzero_rows)] = (
            np.array([*nonzero_rows.values()]) @ x / np.sqrt((x * x).mean())
        )
        assert compute_relative_error(actual, expected) < 1e-4


def write_sparse_llama(path, vocab_size, hidden_size, nonzero_rows):
    """Write a sparse file with one all-zero block and a tied embedding of only `nonzero_rows`."""
    shapes = {f"blk.0.{name}": (32, hidden_size) for name in ("attn_q", "attn_k", "attn_v")}
    shapes |= {f"blk.0.{name}": (32, hidden_size) for name in ("ffn_gate", "ffn_up")}
    shapes |= {f"blk.0.{name}": (hidden_size, 32) for name in ("attn_output", "ffn_down")}
    shapes |= dict.fromkeys(("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"), (hidden_size,))
    writer = gguf.GGUFWriter(path, "llama")
    counts = {"context_length": 32, "block_count": 1, "embedding_length": hidden_size}
    counts |= {"feed_forward_length": 32, "attention.head_count": 1, "attention.key_length": 32}
    for key, count in counts.items():
        writer.add_uint32(f"llama.{key}", count)
    writer.add_layer_norm_rms_eps(1e-9)
    add_vocabulary(writer, 301)
    for name, shape in (shapes | {"token_embd": (vocab_size, hidden_size)}).items():
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype("f4"), 4 * int(np.prod(shape)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for shape in shapes.values():
        writer.write_tensor_data(np.full(shape, len(shape) == 1, np.float32))
    writer.close()
    with open(path, "r+b") as file:
        start = file.seek(0, 2)
        for row, values in nonzero_rows.items():
            file.seek(start + 4 * hidden_size * row)
            file.write(values.tobytes())


def test_a_device_failure_aborts_all_requests(cpu, path):
    model = syclone.load(path, cpu, 128, batch_size=32, sequences=2)
    generations = [model.generate(IDS[:3], 100, ignore_eos=True) for _ in range(3)]
    next(generations[0])
    assert model.healthy
    calls, errors = [], []

    def raise_device_lost(*_):
        calls.append(1)
        raise syclone.DeviceError("the GPU has fallen off the bus")

    def consume_generation(generation):
        with pytest.raises(syclone.DeviceError, match="fallen off the bus") as caught:
            list(generation)
        errors.append(caught.value)

    cpu.runtime.download_async = raise_device_lost
    threads = [
        threading.Thread(target=consume_generation, args=[generation]) for generation in generations
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(errors), len(calls)) == (3, 1)
    assert not model.healthy and "fallen off the bus" in model.failure
    with pytest.raises(syclone.DeviceError, match="must be loaded again"):
        model.generate(IDS)


def test_the_batch_and_the_cache_grow_only_into_spare_memory(cpu, path):
    def get_auto_sizes(spare_bytes):
        with syclone.load(path, cpu, 4096, sequences=4) as minimal:
            available_bytes = sum(minimal.memory.values()) + spare_bytes
        device = make_fake_gpu(cpu, available_bytes)
        with syclone.load(path, device, sequences="auto", cache_size="auto") as model:
            assert sum(model.memory.values()) <= available_bytes - spare_bytes // 2
            return model.ctx_size, model.sequences, model.get_stats().page_count * 32

    assert get_auto_sizes(0) == (4096, 4, 4096)
    assert get_auto_sizes(200 * MIB) == (8192, 64, 32768)


def test_a_split_model_matches_an_unsplit_one_in_grammars_and_embeddings(cpu, path):
    results = []
    for options in ({}, {"gpu_layers": 2}):
        with syclone.load(path, make_fake_gpu(cpu, 99 * MIB), 256, **options) as model:
            generation = model.generate(IDS, grammar="root ::= [a-z]{9}", temperature=0)
            results.append(([token.text for token in generation], model.embed(IDS).tolist()))
    assert len(get_layer_counts(model)) == 2
    assert results[0][0] == results[1][0] and "".join(results[0][0]).isalpha()
    np.testing.assert_allclose(results[0][1], results[1][1], atol=1e-5)
