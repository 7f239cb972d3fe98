"""Random traffic through the scheduler, on a fake executor that verifies every cache access."""

import contextlib
import random
from array import array
from types import SimpleNamespace

import pytest

from syclone.engine.config import SchedulerConfig
from syclone.engine.core import EngineCore
from syclone.engine.request import Request, RequestGroup, group_requests
from syclone.engine.scheduled_batch import PageTable, Sample
from syclone.errors import DeviceError
from syclone.kernels.constants import PAGE_SIZE


def extend_hash(prefix_hash, token):
    return hash((prefix_hash, token))


class FakeExecutor:
    """Each cache entry holds a hash of all tokens up to its own, which also selects the sample."""

    def __init__(self, config, window_size=0, is_recurrent=False):
        decoder = SimpleNamespace(sliding_window=window_size, is_recurrent=is_recurrent)
        self.config, self.cache_config = config, config.get_cache_config(decoder)
        self.window_size = window_size
        self.tokens, self.page_tables, self.cache = {}, {}, {}
        self.should_interrupt = False

    def get_cache_key(self, table, slot, position):
        offset = 0 if table == PageTable.RECURRENT_STATE else position % PAGE_SIZE
        return table, self.page_tables[table, slot, position // PAGE_SIZE], offset

    def apply_updates(self, batch):
        for slot, tokens, _ in batch.slot_assignments:
            self.tokens |= {(slot, position): token for position, token in enumerate(tokens)}
        for table, slot, start, entries in batch.page_table_updates:
            self.page_tables |= {(table, slot, i): page for i, page in enumerate(entries, start)}

    def execute_batch(self, batch, get_masks):
        self.apply_updates(batch)
        if self.should_interrupt:
            raise KeyboardInterrupt
        assert sum(chunk.token_count for chunk in batch.chunks) <= self.config.max_batch_tokens
        samples, reads, writes = [], [], []
        for chunk in batch.chunks:
            slot, start, stop = chunk.slot, chunk.start, chunk.start + chunk.token_count
            hashes = [0]
            for position in range(stop):
                hashes.append(extend_hash(hashes[-1], self.tokens[slot, position]))
            first_positions = {PageTable.FULL_ATTENTION: 0}
            if self.cache_config.window_page_count:
                first_positions[PageTable.SLIDING_WINDOW] = max(0, start + 1 - self.window_size)
            for table, first in first_positions.items():
                entries = [
                    (self.get_cache_key(table, slot, position), hashes[position + 1])
                    for position in range(first, stop)
                ]
                reads += entries
                writes += entries[-chunk.token_count :]
            if self.cache_config.state_count:
                table = PageTable.RECURRENT_STATE
                if start:
                    assert self.cache[self.get_cache_key(table, slot, start - 1)] == hashes[start]
                writes.append((self.get_cache_key(table, slot, stop - 1), hashes[stop]))
            if chunk.sampling:
                self.tokens[slot, stop] = hashes[stop] % 3
                samples.append(Sample(hashes[stop] % 3, 0.0))
            self.cache.update(writes)
        assert len(dict(writes)) == len(writes)
        assert all(self.cache[key] == expected for key, expected in reads)
        return lambda: samples


def compute_expected_tokens(prompt, length):
    tokens, prefix_hash = list(prompt), 0
    for position in range(length):
        if position == len(tokens):
            tokens.append(prefix_hash % 3)
        prefix_hash = extend_hash(prefix_hash, tokens[position])
    return tokens


@pytest.mark.parametrize("seed", range(36))
def test_every_request_finishes_and_reads_only_its_own_cache_entries(seed):
    rng = random.Random(seed)
    config = SchedulerConfig(
        context_length=320,
        page_count=rng.choice([10, 12, 40]),
        max_sequences=rng.choice([1, 2, 3, 7]),
        max_batch_tokens=rng.choice([5, 32, 100]),
    )
    cache_options = [{}, {"window_size": rng.choice([20, 33, 64])}, {"is_recurrent": True}]
    executor = FakeExecutor(config, **cache_options[seed % 3])
    engine, submitted = EngineCore(executor), []
    scheduler = engine.scheduler
    groups = [RequestGroup() for _ in range(3)]
    for _ in range(300):
        if len(scheduler.requests) < 9 and rng.random() < 0.15:
            earlier_tokens = rng.choice(submitted)[0].tokens if submitted else []
            prompt = list(earlier_tokens[: rng.choice([250, rng.randrange(250)])])
            prompt += rng.choices(range(3), k=rng.choice([1, 2, 32, 60]))
            max_length = min(321, len(prompt) + rng.randint(1, 70))
            request = Request(array("i", prompt), max_length, reuse_prefix=rng.random() < 0.8)
            if seed % 2:
                request.group = rng.choice([*groups, request.group])
            submitted.append((request, prompt))
            scheduler.add_request(request)
        for request in scheduler.requests:
            request.abort_requested |= rng.random() < 0.003
            if rng.random() < 0.04:
                request.output_queue.clear()
        executor.should_interrupt = rng.random() < 0.005
        with contextlib.suppress(KeyboardInterrupt):
            engine.run_step()
    executor.should_interrupt = False
    for request, prompt in rng.sample(submitted, len(submitted)):
        while not request.finish_reason:
            for other, _ in submitted:
                if other.group is request.group:
                    other.output_queue.clear()
            assert engine.run_step() or request.abort_requested
        assert list(request.tokens) == compute_expected_tokens(prompt, len(request.tokens))
        assert request.abort_requested or len(request.tokens) == request.max_length
    manager = scheduler.cache_manager
    pools = manager.page_pool, manager.window_pool, manager.state_pool
    assert all(pool.free_count == pool.size for pool in pools)


def test_a_waiting_request_looks_up_its_prefix_once(monkeypatch):
    config = SchedulerConfig(
        context_length=320, page_count=40, max_sequences=1, max_batch_tokens=100
    )
    engine, lookups = EngineCore(FakeExecutor(config)), []
    manager = engine.scheduler.cache_manager
    acquire_prefix = manager.acquire_prefix
    monkeypatch.setattr(
        manager, "acquire_prefix", lambda *args: lookups.append(args) or acquire_prefix(*args)
    )
    requests = [Request(array("i", [1] * 70), 80, reuse_prefix=True) for _ in range(2)]
    for request in requests:
        engine.submit_request(request)
    while engine.run_step():
        pass
    outcomes = [(request.finish_reason, request.prefix_hit_length) for request in requests]
    assert outcomes == [("length", 0), ("length", 64)]
    assert len(lookups) == 2


def create_engine(max_sequences=4, page_count=400, max_batch_tokens=32):
    config = SchedulerConfig(
        context_length=1280,
        page_count=page_count,
        max_sequences=max_sequences,
        max_batch_tokens=max_batch_tokens,
    )
    return EngineCore(FakeExecutor(config))


def submit_group(engine, count, prompt_length, max_tokens, **options):
    with group_requests():
        requests = [
            Request(array("i", [1] * prompt_length), prompt_length + max_tokens, **options)
            for _ in range(count)
        ]
    for request in requests:
        engine.submit_request(request)
    return requests


def run_step_and_read(engine):
    engine.run_step()
    for request in engine.scheduler.requests:
        request.output_queue.clear()


def count_steps_until_finished(engine, requests):
    for step_count in range(10_000):
        if all(request.finish_reason for request in requests):
            return step_count
        run_step_and_read(engine)
    raise AssertionError("the requests have not finished after 10,000 steps")


@pytest.mark.parametrize("elapsed_steps", [1, 6, 7, 11])
@pytest.mark.parametrize("prompt_length", [1, 70])
@pytest.mark.parametrize(
    ("heavy", "limits"),
    [
        pytest.param((2048, 20, 1), {}, id="batch"),
        pytest.param((2048, 20, 1), {"max_sequences": 1}, id="batch-one-slot"),
        pytest.param((2048, 300, 1), {"page_count": 40}, id="batch-full-cache"),
        pytest.param((128, 5, 200), {}, id="choices"),
        pytest.param((128, 28, 200), {"max_sequences": 64, "page_count": 40}, id="choices-cache"),
        pytest.param((128, 1, 200), {"max_sequences": 64}, id="choices-full-batch"),
        pytest.param((1, 1279, 1), {}, id="prompt"),
        pytest.param((1, 1279, 1), {"page_count": 40}, id="prompt-full-cache"),
        pytest.param((1, 1279, 1), {"max_sequences": 1}, id="prompt-one-slot"),
    ],
)
def test_a_short_request_waits_at_most_three_steps(heavy, limits, prompt_length, elapsed_steps):
    engine = create_engine(**limits)
    solo_steps = count_steps_until_finished(engine, submit_group(engine, 1, prompt_length, 1))
    submit_group(engine, *heavy)
    for _ in range(elapsed_steps):
        run_step_and_read(engine)
    steps = count_steps_until_finished(engine, submit_group(engine, 1, prompt_length, 1))
    assert steps <= solo_steps + 3


@pytest.mark.parametrize("heavy", [(1, 640, 3), (9, 40, 20)], ids=["prompt", "choices"])
@pytest.mark.parametrize("limits", [{}, {"page_count": 21}, {"max_sequences": 1}])
def test_endless_short_requests_do_not_starve_a_heavy_one(heavy, limits):
    engine = create_engine(**limits)
    requests = submit_group(engine, *heavy)
    for _ in range(2000):
        if all(request.finish_reason for request in requests):
            break
        if len(engine.scheduler.requests) < 8:
            submit_group(engine, 1, 32, 1)
        run_step_and_read(engine)
    expected = compute_expected_tokens([1] * heavy[1], heavy[1] + heavy[2])
    assert [list(request.tokens) for request in requests] == [expected] * heavy[0]


def test_a_group_has_the_throughput_and_prefix_hits_of_separate_requests():
    def run_groups(sizes):
        engine = create_engine()
        requests = [r for n in sizes for r in submit_group(engine, n, 70, 9, reuse_prefix=True)]
        return count_steps_until_finished(engine, requests), [r.prefix_hit_length for r in requests]

    step_count, hit_lengths = run_groups([20])
    assert (step_count, hit_lengths) == run_groups([1] * 20)
    assert hit_lengths[4:] == [64] * 16


def test_a_group_queues_one_batch_and_all_of_it_can_be_aborted():
    engine = create_engine()
    cancelled, failed = submit_group(engine, 100, 5, 9), submit_group(engine, 100, 5, 9)
    assert engine.get_stats()[:2] == (0, 8)
    engine.run_step()
    assert engine.get_stats()[:2] == (4, 4)
    for request in cancelled:
        request.abort_requested = True
    engine.run_step()
    assert {request.finish_reason for request in cancelled} == {"cancelled"}
    engine.scheduler.abort_all_requests(DeviceError("injected"))
    assert {str(request.error) for request in failed} == {"injected"}
    assert engine.get_stats()[:3] == (0, 0, 0)
