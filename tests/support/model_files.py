"""Generators of small GGUF files, tokenizers and checkpoints, and a llama.cpp loader."""

import json
import random
from functools import cache
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save_file
from tokenizers import models, pre_tokenizers, trainers

SHARED_VOCAB_DIRECTORY = Path(__file__).parents[3] / "shared" / "vocab"
CONTROL_TOKENS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FRAGMENTS = [
    *["the", " the", "The", " quick", "Hello", "world", "ing", "camelCase", "HTTPServer", "a", "I"],
    *["'s", "'S", "'ll", "'RE", "'", '"', ".", ",", "...", "?!", "/", "(", ")", "<", ">", "|", "$"],
    *[" ", " ", " ", "  ", "    ", " " * 19, "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "▁"],
    *["0", "7", "12", "12345", "3.14", "²", "٣", "_", "-", "+=", "\x01", "\x04", "\x85", "\u200d"],
    *["é", "e\u0301", "ſ", "привет", "Мир", "中文", "テスト", "한글", "नमस्ते", "，", "🦙", "😁"],
]


def make_random_texts(count, extra_fragments=(), seed=0):
    rng, fragments = random.Random(seed), [*FRAGMENTS, *extra_fragments]
    return ["".join(rng.choices(fragments, k=rng.randint(1, 30))) for _ in range(count)]


def write_gguf(path, metadata=(), tensors=(), **options):
    """Write with the `gguf` package. Each tensor is an array or a `(bytes, type)` pair."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in dict(metadata).items():
        value_type = gguf.GGUFValueType.get_type(value)
        if value_type == gguf.GGUFValueType.INT32:
            value_type = gguf.GGUFValueType.UINT32
        writer.add_key_value(key, value, value_type)
    for name, tensor in dict(tensors).items():
        data, tensor_type = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@cache
def train_tokenizer(style):
    """Return a small tokenizer's JSON. `style` is "bytes" (GPT-2) or "pieces" (SentencePiece)."""
    texts = make_random_texts(400, seed=1)
    if style == "bytes":
        tokenizer = tokenizers.Tokenizer(models.BPE())
        # With no splits in training, merges span every boundary, which exposes any wrong split.
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
        special_tokens = CONTROL_TOKENS
    else:
        tokenizer = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
        tokenizer.normalizer = tokenizers.normalizers.Sequence(
            [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        )
        texts, options = [text.replace("🦙", "") for text in texts], {}
        special_tokens = ["<unk>", *CONTROL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=1000,
        special_tokens=special_tokens,
        show_progress=False,
        max_token_length=24,
        **options,
    )
    tokenizer.train_from_iterator(texts, trainer)
    if style == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    spec = json.loads(tokenizer.to_str())
    spec["added_tokens"] = [t for t in spec["added_tokens"] if not t["content"].startswith("<0x")]
    return json.dumps(spec)


def write_vocabulary(path, model="gpt2", template=None, **keys):
    """Write a tokenizer-only file. `keys` go under `tokenizer.ggml.`; None removes a key."""
    spec = json.loads(train_tokenizer("bytes" if model == "gpt2" else "pieces"))["model"]
    tokens = [*sorted(spec["vocab"], key=spec["vocab"].get), "<think>", "</think>"]
    token_types = {"<unk>": 2, "<think>": 4, "</think>": 4} | dict.fromkeys(CONTROL_TOKENS, 3)
    values = {
        "model": model,
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [
            token_types.get(token, 6 if token.startswith("<0x") else 1) for token in tokens
        ],
        "scores": [-float(id) for id in range(len(tokens))],
        "merges": [" ".join(pair) for pair in spec["merges"]],
        "bos_token_id": tokens.index("<s>"),
        "eos_token_id": tokens.index("</s>"),
    } | keys
    metadata = {f"tokenizer.ggml.{key}": v for key, v in values.items() if v is not None}
    return write_gguf(path, metadata | ({"tokenizer.chat_template": template} if template else {}))


def write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")


def make_llama_weights(dtype=ml_dtypes.bfloat16):
    rng = np.random.default_rng(0)
    shapes = {"model.embed_tokens": (1024, 64), "model.norm": (64,), "lm_head": (1024, 64)}
    for layer in range(2):
        block = {
            "input_layernorm": (64,),
            "post_attention_layernorm": (64,),
            "self_attn.q_proj": (128, 64),
            "self_attn.k_proj": (64, 64),
            "self_attn.v_proj": (64, 64),
            "self_attn.o_proj": (64, 128),
            "mlp.gate_proj": (80, 64),
            "mlp.up_proj": (80, 64),
            "mlp.down_proj": (64, 80),
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    weights = {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = rng.normal(len(shape) == 1, 0.15, shape).astype(dtype)
    return weights


def write_checkpoint(directory, weights=None, style="bytes", shard_count=1, **config):
    """Write a tiny Llama in the `transformers` layout. `config` overrides its config.json."""
    directory.mkdir(parents=True, exist_ok=True)
    weights = weights or make_llama_weights()
    if shard_count == 1:
        save_file(weights, directory / "model.safetensors", {"format": "pt"})
    else:
        files = {
            name: f"model-{index % shard_count + 1:05}-of-{shard_count:05}.safetensors"
            for index, name in enumerate(weights)
        }
        for file in set(files.values()):
            save_file({n: w for n, w in weights.items() if files[n] == file}, directory / file)
        write_json(
            directory / "model.safetensors.index.json", {"metadata": {}, "weight_map": files}
        )
    defaults = {
        "model_type": "llama",
        "vocab_size": 1024,
        "hidden_size": 64,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 256,
    }
    write_json(directory / "config.json", defaults | config)
    (directory / "tokenizer.json").write_text(train_tokenizer(style), encoding="utf-8")
    options = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": CHATML}
    write_json(directory / "tokenizer_config.json", options)
    return directory


def load_llama_cpp(path, **options):
    module = pytest.importorskip("llama_cpp")
    return module.Llama(str(path), verbose=False, n_threads=1, n_threads_batch=1, **options)
