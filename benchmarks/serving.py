"""Throughput over HTTP in tokens/s, measured against a real server process.

    python benchmarks/serving.py MODEL [--device cuda] [--users 8,32] [--tg128 530]

One user is compared with `syclone bench`. Many users each send a 512-token prompt; as in
llama-batched-bench, their aggregate rate covers the interval in which all of them are decoding.
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

SYCLONE = [sys.executable, "-m", "syclone"]
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["reader", "writer", "owner"]},
    },
    "required": ["name", "age", "role"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": RECORD, "minItems": 1000}
"""Too long for any completion to finish, and forces a random model through every subschema."""


@dataclass
class StreamTiming:
    send_time: float
    chunk_times: list[float]
    """The `perf_counter` value at which each text chunk arrived."""
    token_count: int

    def count_tokens_between(self, start: float, stop: float) -> float:
        """The chunk count is scaled, because a token that is a partial character has no chunk."""
        chunk_count = sum(start < t <= stop for t in self.chunk_times)
        return chunk_count * self.token_count / len(self.chunk_times)


async def run_stream(
    port: int, prompt_length: int, token_count: int, **fields: object
) -> StreamTiming:
    ids = random.choices(range(3, 300), k=prompt_length)
    request = {"prompt": ids, "max_tokens": token_count, "ignore_eos": True, "stream": True}
    body = json.dumps(request | {"stream_options": {"include_usage": True}} | fields)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    headers = f"Host: 127.0.0.1\r\nConnection: close\r\nContent-Length: {len(body)}"
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    send_time, chunk_times, received = time.perf_counter(), [], bytearray()
    while data := await reader.read(1 << 16):
        chunk_times += [time.perf_counter()] * data.count(b'"finish_reason":null')
        received += data
    writer.close()
    if f'"completion_tokens":{token_count},'.encode() not in received:
        raise RuntimeError(f"incomplete response: {bytes(received[-400:])!r}")
    return StreamTiming(send_time, chunk_times, token_count)


async def measure_throughput(
    port: int, user_count: int, prompt_length: int, token_count: int, **fields: object
) -> list[float]:
    """Return tokens/s while all users decode, and end to end (including prefill)."""
    streams = await asyncio.gather(
        *(run_stream(port, prompt_length, token_count, **fields) for _ in range(user_count))
    )
    start, stop = max(s.chunk_times[0] for s in streams), min(s.chunk_times[-1] for s in streams)
    if stop <= start:
        raise RuntimeError("the streams never all decoded concurrently: the KV cache is too small")
    elapsed = max(s.chunk_times[-1] for s in streams) - min(s.send_time for s in streams)
    decode_rate = sum(s.count_tokens_between(start, stop) for s in streams) / (stop - start)
    return [decode_rate, user_count * token_count / elapsed]


@contextmanager
def start_server(command: list[str]) -> Iterator[tuple[int, subprocess.Popen[str]]]:
    """Run the `serve` command line `command` on a free port. Yield the port and the process."""
    with subprocess.Popen(
        [*command, "--port", "0"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stderr
            while not (line := server.stderr.readline()).startswith("listening on"):
                if not line:
                    sys.exit("the server did not start")
                sys.stderr.write(line)
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr]).start()
            yield int(line.rpartition(":")[2]), server
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--users", default="8,32")
    parser.add_argument("--repetitions", type=int, default=3)
    parser.add_argument("--tg128", type=float, help="the result of `syclone bench`, if known")
    options = parser.parse_args()
    device = ["--device", options.device]
    if not (tg128 := options.tg128):
        bench = [*SYCLONE, "bench", "-m", options.model, "-p", "0", "-r", "3", "-o", "json"]
        tg128 = json.loads(subprocess.check_output([*bench, *device]))[-1]["avg_ts"]
    cases = [
        ("1 user", (1, 8, 128), {}),
        ("1 user, JSON schema", (1, 8, 128), {"json_schema": SCHEMA}),
        *((f"{n} users", (int(n), 512, 128 + int(n)), {}) for n in options.users.split(",")),
    ]
    with start_server([*SYCLONE, "serve", options.model, *device]) as (port, _):
        print(f"| Case | Decode | Of tg128 ({tg128:.1f}) | Including prefill |")
        print("|---|---|---|---|")
        for name, sizes, fields in cases:
            # The first run compiles and records the graphs of its batch buckets.
            count = options.repetitions + 1
            runs = [asyncio.run(measure_throughput(port, *sizes, **fields)) for _ in range(count)]
            decode_rate, overall_rate = map(statistics.median, zip(*runs[1:], strict=True))
            cells = f"{decode_rate:,.1f} | {decode_rate / tg128:.0%} | {overall_rate:,.1f}"
            print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
