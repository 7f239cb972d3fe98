"""A script that mutates the headers of the given GGUF files, under memory and CPU time limits.

Each mutant passes through every loading step that needs no device. Prints how many were loaded and
how many were rejected.
"""

import mmap
import random
import resource
import signal
import sys
from collections import Counter

import psutil

from syclone.errors import ModelError
from syclone.formats.gguf.file import GGUFFile
from syclone.formats.gguf.header import read_header
from syclone.models.architectures.registry import build_model
from syclone.tokenizer.tokenizer import Tokenizer

ROUND_COUNT, ROUND_TIMEOUT_SECONDS, MEMORY_HEADROOM_BYTES = 400, 2, 256 << 20
EDGE_VALUES = [0, 1, 2, 3, 8, 9, 31, 255, 1 << 16, 1 << 30, (1 << 31) - 1, 1 << 31, 1 << 63, -1]


def try_loading(path):
    try:
        with GGUFFile(path) as file:
            dict(file.metadata)
            Tokenizer(file).encode("a cat, 🦙")
            build_model(file)
    except ModelError as error:
        assert str(error).startswith(path), error
        return "rejected"
    return "loaded"


def fuzz_header(path, data, rng):
    header = read_header(data)
    original = data[: header.data_start]
    # Most header bytes belong to names. The numeric fields, which matter more, follow them.
    names = [*header.metadata, *(tensor.name for tensor in header.tensors)]
    name_ends = [original.index(name.encode()) + len(name) for name in names]
    for _ in range(ROUND_COUNT):
        for _ in range(rng.choice([1, 1, 2, 3])):
            name_end = rng.choice(name_ends[: rng.choice([len(header.metadata), len(name_ends)])])
            offset = rng.choice(
                [rng.randrange(len(original)), name_end + 4 * rng.randrange(6), name_end + 4]
            )
            width, value = rng.choice([1, 4, 4, 8]), rng.choice([*EDGE_VALUES, rng.getrandbits(64)])
            data[offset : offset + width] = (value % 256**width).to_bytes(width, "little")
        signal.setitimer(signal.ITIMER_PROF, ROUND_TIMEOUT_SECONDS)  # SIGPROF kills the process
        yield try_loading(path)
        data[: len(original)] = original


def main():
    limit = psutil.Process().memory_info().vms + MEMORY_HEADROOM_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    outcomes, rng = Counter(), random.Random(0)
    for path in sys.argv[1:]:
        with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as data:
            outcomes.update(fuzz_header(path, data, rng))
    print(outcomes["loaded"], outcomes["rejected"])


if __name__ == "__main__":
    main()
