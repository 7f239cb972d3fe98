"""SmolLM2-135M-Instruct, and the error of an engine on it relative to an fp32 reference."""

import ctypes
from pathlib import Path

import numpy as np

from support.numpy_reference import compute_kl_divergence, compute_llama_logits
from syclone import Tokenizer
from syclone.loader.convert import convert_model

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANT_MIXES = ("Q4_0", "Q4_K_M", "Q8_0")
PROSE_PATH = Path(__file__).with_name("prose.txt")


def quantize_model(mix, directory):
    """Return the path of the model as llama.cpp quantizes it to `mix`, cached in `directory`."""
    source_path, path = directory / "smol-f16.gguf", directory / f"smol-{mix}.gguf"
    if not path.exists():
        import llama_cpp

        if not source_path.exists():
            convert_model(MODEL_ID, source_path, "f16")
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}")
        status = llama_cpp.llama_model_quantize(
            bytes(source_path), bytes(path), ctypes.byref(options)
        )
        assert status == 0
    return path


class AccuracyReference:
    """The fp32 logits of the GGUF file at `path` for a page of prose.

    Both methods return the KL divergences from those logits, as [prefill, decode].
    """

    def __init__(self, path):
        self.path = path
        self.token_ids = Tokenizer.from_gguf(path).encode(PROSE_PATH.read_text(encoding="utf-8"))
        self.expected_logits = compute_llama_logits(path, self.token_ids, np.float32)

    def measure_model(self, model):
        return [
            compute_kl_divergence(
                self.expected_logits, model.logits(self.token_ids, batch_size=batch_size)
            )
            for batch_size in (None, 1)
        ]

    def measure_llama_cpp(self):
        import llama_cpp

        llama = llama_cpp.Llama(str(self.path), n_ctx=512, logits_all=True, verbose=False)
        token_count, divergences = len(self.token_ids), []
        for batch_size in (token_count, 1):
            llama.reset()
            for start in range(0, token_count, batch_size):
                llama.eval(self.token_ids[start : start + batch_size])
            divergences.append(
                compute_kl_divergence(self.expected_logits, llama.scores[:token_count])
            )
        return divergences
