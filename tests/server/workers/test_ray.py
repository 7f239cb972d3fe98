"""Failover between two replicas on a local Ray cluster."""

import asyncio
import os
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import openai
import psutil
import pytest
from prometheus_client import Counter as Metric
from support.scripted_model import TOOLS, create_user_messages
from support.servers import COMPLETIONS_PATH, ServerProcess, wait_until

from syclone.server.errors import APIError
from syclone.server.events import (
    ChoiceDelta,
    GenerationResult,
    StreamDelta,
    StreamEnd,
    StreamStart,
    Usage,
)
from syclone.utils.paths import get_cache_directory

pytestmark = [
    pytest.mark.xdist_group("ray"),
    pytest.mark.skipif(not find_spec("ray"), reason="the ray extra is not installed"),
]
# These restrict Ray to loopback and disable its telemetry.
LOCAL_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
CLUSTER_SCRIPT = """
import ray
sizes = {"num_cpus": 0, "num_gpus": 0, "object_store_memory": 80 << 20}
cluster = ray.init("local", include_dashboard=False, **sizes)
print("at", cluster.address_info["gcs_address"], flush=True)
input()
"""
RESULT_EVENTS = [GenerationResult("model", [], Usage(1))]
STREAM_EVENTS = [
    StreamStart("model", [""]),
    StreamDelta([ChoiceDelta(0, [], {}, None)]),
    StreamDelta([ChoiceDelta(0, [], {}, "stop")]),
    StreamEnd(Usage(1)),
]


@pytest.fixture
def cluster(tmp_path):
    # Without this file in its home directory, Ray queries the cloud metadata services.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    home = {
        "HOME": str(tmp_path),
        "USERPROFILE": str(tmp_path),
        "SYCLONE_CACHE": str(get_cache_directory()),
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", CLUSTER_SCRIPT]
    with subprocess.Popen(command, env=os.environ | LOCAL_ENVIRONMENT | home, **pipes) as process:
        address = next(line for line in process.stdout if line.startswith("at ")).split()[1]
        yield address, psutil.Process(process.pid), LOCAL_ENVIRONMENT | home
        process.communicate("\n", 120)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
@pytest.mark.parametrize("events", [RESULT_EVENTS, STREAM_EVENTS], ids=["result", "stream"])
def test_replica_death_fails_only_a_stream_in_progress(events):
    from ray.exceptions import RayActorError

    from syclone.server.workers.ray import run_with_failover

    class FakeCall:
        """Dies after `event_count` events, or never if that is None."""

        def __init__(self, event_count):
            self.event_count = event_count

        async def __aiter__(self):
            for event in events[: self.event_count]:
                yield event
            if self.event_count is not None:
                raise RayActorError

        def cancel(self):
            pass

    async def collect_events(*event_counts):
        received, losses = [], Metric("losses", "", registry=None)
        try:
            async for event in run_with_failover(map(FakeCall, event_counts).__next__, losses):
                received.append(event)
        except APIError as error:
            received.append(error.code)
        return received

    for count in range(len(events) + 1):
        in_progress = 1 < count < len(events)
        expected = [*events[:count], "replica_lost"] if in_progress else events
        assert asyncio.run(collect_events(count, None)) == expected
    assert asyncio.run(collect_events(0, 0, 0)) == ["replica_lost"]


def is_replica(process):
    try:
        return "ServeReplica" in "".join(process.cmdline())
    except psutil.NoSuchProcess:
        return False


def test_requests_continue_when_a_replica_is_killed_under_load(cluster, scripted_model_path):
    address, head, environment = cluster
    outcomes, done = Counter(), threading.Event()

    def list_replicas():
        return list(filter(is_replica, head.children(recursive=True)))

    def run_client(stream):
        while not done.is_set():
            try:
                response = server.create_chat(create_user_messages("!hello"), stream=stream)
                parts = (
                    [c.choices[0].delta for c in response]
                    if stream
                    else [response.choices[0].message]
                )
                outcomes["".join(part.content or "" for part in parts)] += 1
            except openai.APIError as error:
                assert stream and error.code == "replica_lost", error

    options = "--ray", address, "--replicas", 2, "--parallel", 2, "-c", 99_999
    with ServerProcess(scripted_model_path, *options, environment=environment) as server:
        wait_until(lambda: server.fetch_response("/health")[0] == 200)
        assert server.fetch_response("/v1/models")[1]["data"][0]["id"] == "scripted"
        invalid_body = {"prompt": "a", "temperature": -1, "stream": True}
        assert server.fetch_response(COMPLETIONS_PATH, invalid_body)[0] == 400
        message = server.create_chat(create_user_messages("!calls"), tools=TOOLS).choices[0].message
        assert len(message.tool_calls) == 2
        # Disconnected streams must release the four request slots.
        for _ in range(5):
            endless = server.send_request(
                COMPLETIONS_PATH, {"prompt": "!forever", "max_tokens": 99_999, "stream": True}
            )
            assert endless.getresponse().readline().startswith(b"data: ")
            endless.close()
        victim, _ = list_replicas()
        with ThreadPoolExecutor(6) as pool:
            clients = [pool.submit(run_client, i % 2 == 0) for i in range(6)]
            try:
                wait_until(lambda: outcomes.total() >= 12)
                victim.kill()
                count_at_kill = outcomes.total()
                wait_until(lambda: outcomes.total() >= count_at_kill + 30)
            finally:
                done.set()
        assert [future.result() for future in clients] == [None] * 6
        assert list(outcomes) == ["Hello there, world!"]
        wait_until(lambda: len(list_replicas()) == 2 and victim not in list_replicas())
    assert server.process.returncode == 0
    wait_until(lambda: not list_replicas())
