"""How much the heaviest allowed request of each kind delays other clients of a real server.

    python benchmarks/fairness.py MODEL [--device cuda] [--seconds 5] [SERVE OPTIONS]

While one client repeats the heavy request, a second sends 1-token probes and a third polls
/health. "Extra steps" are the engine steps of a probe beyond those on an idle server. The last
line compares decoding under a JSON schema with plain decoding.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from collections import Counter
from pathlib import Path
from typing import IO, Any

from serving import SCHEMA, measure_throughput, start_server
from step_counting_cli import PROBE_PROMPT

COMPLETIONS_PATH = "/v1/completions"
_POLL_INTERVAL_SECONDS = 0.02

type HTTPRequest = tuple[str, dict[str, Any]]
"""A path and a JSON body."""


def build_heavy_requests(context_length: int) -> dict[str, HTTPRequest]:
    def create_prompt(length: int) -> list[int]:
        return random.choices(range(3, 300), k=min(length, context_length - 1))

    def create_completion(**fields: object) -> HTTPRequest:
        defaults = {"prompt": create_prompt(8), "max_tokens": 512, "ignore_eos": True}
        return COMPLETIONS_PATH, defaults | {"cache_prompt": False} | fields

    properties = {f"property_{index}": {"type": "string"} for index in range(1000)}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "2,048 embeddings": ("/v1/embeddings", {"input": [create_prompt(512)] * 2048}),
        "n=128": create_completion(n=128),
        "A prompt that fills the context": create_completion(prompt=create_prompt(context_length)),
        "499,000 characters": create_completion(
            prompt="".join(random.choices("abcdefghij ", k=499_000))
        ),
        "1,000 properties, n=128": create_completion(json_schema=schema, n=128),
        "An ambiguous grammar": create_completion(grammar="root ::= root root | [a-z]"),
    }


async def fetch_response(port: int, path: str, body: str = "") -> tuple[int, bytes]:
    """Return the status and the body. Cancellation disconnects."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        headers = f"Host: 127.0.0.1\r\nConnection: close\r\nContent-Length: {len(body)}"
        method = "POST" if body else "GET"
        writer.write(f"{method} {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        head, _, content = (await reader.read()).partition(b"\r\n\r\n")
        return int(head.split()[1]), content
    finally:
        writer.close()


async def measure_latencies(port: int, seconds: float, path: str, body: str = "") -> list[float]:
    """Repeat a request for `seconds`, and return its latencies in milliseconds."""
    latencies, deadline = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline:
        status, content = await fetch_response(port, path, body)
        if status != 200:
            raise RuntimeError(f"{path} returned {status}: {content!r}")
        latencies.append(1000 * (time.perf_counter() - start))
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
    return latencies


async def measure_interference(
    port: int, step_log: IO[str], seconds: float, heavy: HTTPRequest | None
) -> tuple[list[int], list[float], list[float], Counter[int]]:
    """Return the probes' steps and latencies, /health's latencies, and the statuses of `heavy`."""
    statuses = Counter[int]()

    async def repeat_request(path: str, body: str) -> None:
        while True:
            statuses[(await fetch_response(port, path, body))[0]] += 1

    task = asyncio.create_task(repeat_request(heavy[0], json.dumps(heavy[1]))) if heavy else None
    probe = json.dumps({"prompt": PROBE_PROMPT, "max_tokens": 1})
    probe_latencies, health_latencies = await asyncio.gather(
        measure_latencies(port, seconds, COMPLETIONS_PATH, probe),
        measure_latencies(port, seconds, "/health"),
    )
    if task and not task.cancel():
        task.result()
    step_counts = [int(step_log.readline()) for _ in probe_latencies]
    return step_counts, probe_latencies, health_latencies, statuses


async def run_benchmark(port: int, step_log: IO[str], seconds: float) -> None:
    [model] = json.loads((await fetch_response(port, "/v1/models"))[1])["data"]
    print("| Beside | Probes | Extra steps, max | Probe ms, median | /health ms, max | Statuses |")
    print("|---|--:|--:|--:|--:|---|")
    idle_steps = 0
    for name, heavy in {"Nothing": None, **build_heavy_requests(model["context_length"])}.items():
        steps, probe, health, statuses = await measure_interference(port, step_log, seconds, heavy)
        idle_steps = idle_steps or statistics.median_low(steps)
        outcomes = ", ".join(f"{count} x {status}" for status, count in statuses.items())
        figures = f"{max(steps) - idle_steps} | {statistics.median(probe):.1f} | {max(health):.1f}"
        print(f"| {name} | {len(steps)} | {figures} | {outcomes} |", flush=True)
    plain_rates, schema_rates = [], []
    for _ in range(5):
        plain_rates.append((await measure_throughput(port, 1, 8, 128))[0])
        schema_rates.append((await measure_throughput(port, 1, 8, 128, json_schema=SCHEMA))[0])
    plain, schema = statistics.median(plain_rates), statistics.median(schema_rates)
    print(f"\nUnder a schema: {schema:,.1f} tokens/s, {schema / plain:.1%} of plain {plain:,.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seconds", type=float, default=5, help="the duration of each case")
    options, serve_options = parser.parse_known_args()
    command = [sys.executable, str(Path(__file__).with_name("step_counting_cli.py")), "serve"]
    command += [options.model, "--device", options.device, *serve_options]
    with start_server(command) as (port, server):
        assert server.stdout
        asyncio.run(run_benchmark(port, server.stdout, options.seconds))


if __name__ == "__main__":
    main()
