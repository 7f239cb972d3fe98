"""Print the KL divergence of syclone and llama.cpp from an fp32 reference on SmolLM2.

    python benchmarks/accuracy.py DIRECTORY llama.cpp cpu cuda

The quantized models are cached in DIRECTORY. Creating them needs llama-cpp-python.
"""

import argparse
from pathlib import Path

import support_path  # noqa: F401
from support.real_model import QUANT_MIXES, AccuracyReference, quantize_model

import syclone


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("engines", nargs="+", help="llama.cpp, or a syclone device")
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    print("| Type | Engine | Prefill | Decode |\n|---|---|--:|--:|")
    for mix in QUANT_MIXES:
        reference = AccuracyReference(quantize_model(mix, args.directory))
        for engine in args.engines:
            if engine == "llama.cpp":
                prefill, decode = reference.measure_llama_cpp()
            else:
                with syclone.load(reference.path, engine, 512) as model:
                    prefill, decode = reference.measure_model(model)
            print(f"| {mix} | {engine} | {prefill:.2g} | {decode:.2g} |", flush=True)


if __name__ == "__main__":
    main()
