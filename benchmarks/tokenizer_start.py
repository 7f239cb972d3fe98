"""Time a tokenizer's start-up, and the later call that builds its full merge table.

python benchmarks/tokenizer_start.py FILE.gguf ...
"""

import sys
import time

from syclone.formats.gguf.file import GGUFFile
from syclone.tokenizer.tokenizer import Tokenizer

PROMPT = "Explain why the sky is blue, in three short sentences."


def time_tokenizer(path: str) -> str:
    start = time.perf_counter()
    with GGUFFile(path) as file:
        opened = time.perf_counter()
        tokenizer = Tokenizer(file)
    tokenizer.encode(PROMPT)
    first_encoded, slowest = time.perf_counter(), 0.0
    for _ in range(300):
        before = time.perf_counter()
        tokenizer.encode(PROMPT)
        slowest = max(slowest, time.perf_counter() - before)
    seconds = " | ".join(f"{t:.3f} s" for t in (opened - start, first_encoded - opened, slowest))
    return f"| {path} | {len(tokenizer):,} | {seconds} |"


if __name__ == "__main__":
    print("| File | Tokens | Header | First prompt | All merges |\n|---|--:|--:|--:|--:|")
    for argument in sys.argv[1:]:
        print(time_tokenizer(argument))
