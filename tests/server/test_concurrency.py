"""Concurrent clients."""

import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import hf_checkpoints
from support.scripted_model import TOOLS, WEATHER_SCHEMA, create_user_messages
from support.servers import CHAT_PATH, COMPLETIONS_PATH, EMBEDDINGS_PATH, ServerProcess

pytestmark = pytest.mark.xdist_group("server")
LOGPROB_TOLERANCE = 0.03


@pytest.fixture(params=["dense", "hybrid"])
def oversubscribed_server(request, tmp_path):
    """A server whose KV cache is too small for the concurrent requests."""
    if request.param == "dense":
        yield request.getfixturevalue("tiny_server")
        return
    options = "-c", hf_checkpoints.CONTEXT_LENGTH, "--cache-size", 320, "--parallel", 4, "-b", 32
    with ServerProcess(
        hf_checkpoints.build_tiny_checkpoint("qwen35", tmp_path).path, *options
    ) as server:
        yield server


def test_concurrent_requests_match_their_solo_runs(oversubscribed_server, rng):
    def get_logprobs(body):
        status, response = oversubscribed_server.fetch_response(COMPLETIONS_PATH, body)
        assert status == 200, response
        return response["choices"][0]["logprobs"]

    shared_prefix = rng.integers(3, 301, 80).tolist()
    greedy = {"temperature": 0, "ignore_eos": True}
    bodies = [
        {
            "prompt": shared_prefix[: i * 9] + rng.integers(3, 301, 5).tolist(),
            "max_tokens": 40,
            "logprobs": 2,
        }
        | greedy
        | [{}, {"grammar": "root ::= [a-z]{99}"}, {"logit_bias": {str(50 + i): 2}}][i % 3]
        for i in range(10)
    ]
    solo_runs = [get_logprobs(body | {"cache_prompt": False}) for body in bodies]
    with ThreadPoolExecutor(len(bodies)) as pool:
        batched_runs = list(pool.map(get_logprobs, bodies * 2))
    compared_count = 0
    for solo, batched in zip(solo_runs * 2, batched_runs, strict=True):
        assert len(solo["tokens"]) == len(batched["tokens"]) == 40
        for i, token in enumerate(solo["tokens"]):
            best = [max(run["top_logprobs"][i].values()) for run in (solo, batched)]
            assert best[0] == pytest.approx(best[1], abs=LOGPROB_TOLERANCE)
            if token != batched["tokens"][i]:  # Rounding broke a near-tie differently.
                break
            chosen = [run["token_logprobs"][i] for run in (solo, batched)]
            assert chosen[0] == pytest.approx(chosen[1], abs=LOGPROB_TOLERANCE)
            compared_count += 1
    assert compared_count > 0.8 * 40 * len(batched_runs)


def test_soak_has_no_server_errors_and_leaks_no_pages_or_memory(tiny_server):
    def run_client(seed):
        generator = random.Random(seed)
        text = "abc" * generator.randrange(20) + str(generator.randrange(99))
        options = {"max_tokens": generator.randrange(1, 9), "stream": generator.random() < 0.5}
        path, body, expected = generator.choice(
            [
                (CHAT_PATH, {"messages": create_user_messages(text)}, 200),
                (
                    CHAT_PATH,
                    {"messages": create_user_messages(text), "n": 2, "stop": "w", "logprobs": True},
                    200,
                ),
                (
                    CHAT_PATH,
                    {"messages": create_user_messages(text), "json_schema": WEATHER_SCHEMA},
                    200,
                ),
                (CHAT_PATH, {"messages": create_user_messages(text), "tools": TOOLS}, 400),
                (COMPLETIONS_PATH, {"prompt": text, "seed": seed, "logit_bias": {"9": 3}}, 200),
                (COMPLETIONS_PATH, {"prompt": text, "grammar": "root ::= [0-9]+"}, 200),
                (EMBEDDINGS_PATH, {"input": [text, "a"]}, 200),
            ]
        )
        if seed % 10 == 0:
            connection = tiny_server.send_request(
                path, body | options | {"max_tokens": 150, "ignore_eos": True}
            )
            if options["stream"]:
                connection.getresponse().read(1)
            connection.close()
            return "disconnected"
        status, response = tiny_server.fetch_response(path, body | options)
        assert status == expected, response
        if isinstance(response, str):
            *events, done, _ = response.split("\n\n")
            assert done == "data: [DONE]"
            assert json.loads(events[-1][6:])["choices"][0]["finish_reason"]
        return status

    outcomes, rss_bytes = Counter(), []
    with ThreadPoolExecutor(32) as pool:
        for start in range(0, 2000, 500):
            outcomes.update(pool.map(run_client, range(start, start + 500)))
            tiny_server.wait_until_idle()
            rss_bytes.append(psutil.Process(tiny_server.process.pid).memory_info().rss)
    assert (outcomes["disconnected"], outcomes.total()) == (200, 2000)
    assert tiny_server.get_metric("requests_total", status="499") > 0
    assert tiny_server.get_metric("requests_total", status="500") == 0
    # The graphs of new batch buckets and the tokenizer's word cache still grow slightly.
    # Under Wine, RSS also grows in steps, though no Python object leaks. The cause is unknown.
    max_growth_mib = 32 if sys.platform == "win32" else 8
    assert rss_bytes[-1] - rss_bytes[1] < max_growth_mib << 20, np.diff(rss_bytes)
