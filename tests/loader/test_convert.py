"""`syclone convert`: tensor types, tokenizers, and rejected inputs."""

import json
import os
import subprocess
import sys
import time

import gguf
import ml_dtypes
import numpy as np
import pytest
import tokenizers
from support.model_files import (
    CHATML,
    load_llama_cpp,
    make_llama_weights,
    make_random_texts,
    train_tokenizer,
    write_checkpoint,
    write_gguf,
    write_json,
)

from syclone.errors import InputError, ModelError
from syclone.formats.gguf.file import GGUFFile
from syclone.loader.convert import MATRIX_TYPES, convert_model
from syclone.tokenizer.tokenizer import Tokenizer

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "Абв 田中"


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.gguf"


def dequantize_tensor(tensor):
    rows = tensor.data.reshape(*tensor.shape[:-1], -1)
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[tensor.type]).copy()


def compute_llama_cpp_logits(path, ids):
    model = load_llama_cpp(path, n_ctx=64, logits_all=True)
    model.eval(ids)
    return model.scores[: len(ids)]


@pytest.mark.parametrize("matrix_type", MATRIX_TYPES)
def test_each_type_preserves_the_values(directory, output_path, matrix_type):
    convert_model(write_checkpoint(directory), output_path, matrix_type)
    with GGUFFile(output_path) as file:
        types = {name: tensor.type for name, tensor in file.tensors.items()}
        up = dequantize_tensor(file.tensors["blk.1.ffn_up.weight"])
    assert types["blk.1.ffn_up.weight"] == matrix_type.upper()
    assert types["output_norm.weight"] == "F32"
    assert types["output.weight"] == matrix_type.upper().replace("Q4_0", "Q8_0")
    # This matrix has 80 columns, which is not a multiple of the block size.
    assert types["blk.0.ffn_down.weight"] == ("F16" if "q" in matrix_type else matrix_type.upper())
    expected = make_llama_weights()["model.layers.1.mlp.up_proj.weight"].astype(np.float32)
    np.testing.assert_allclose(
        up, expected, atol={"q8_0": 0.003, "q4_0": 0.08}.get(matrix_type, 1e-7)
    )


@pytest.mark.parametrize("matrix_type", ["f16", "bf16", "q8_0", "q4_0"])
def test_llama_cpp_reads_each_type(directory, output_path, matrix_type):
    f32_path, ids = output_path.with_name("exact.gguf"), list(range(300, 316))
    convert_model(write_checkpoint(directory), f32_path, "f32")
    convert_model(f32_path, output_path, matrix_type)
    logits = [compute_llama_cpp_logits(path, ids).ravel() for path in (f32_path, output_path)]
    assert np.corrcoef(logits)[0, 1] > (0.85 if matrix_type == "q4_0" else 0.995)


def test_rope_rows_are_interleaved(directory, output_path):
    convert_model(write_checkpoint(directory), output_path, "f32")
    source = make_llama_weights()["model.layers.0.self_attn.k_proj.weight"].astype(np.float32)
    with GGUFFile(output_path) as file:
        rows = dequantize_tensor(file.tensors["blk.0.attn_k.weight"])
    np.testing.assert_array_equal(rows[[0, 1, 2, 32, 33]], source[[0, 16, 1, 32, 48]])


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_tokenizer_matches_the_source_tokenizer(directory, output_path, style):
    convert_model(write_checkpoint(directory, style=style), output_path)
    tokenizer, source = (
        Tokenizer.from_gguf(output_path),
        tokenizers.Tokenizer.from_str(train_tokenizer(style)),
    )
    for text in make_random_texts(200, ["<|im_end|>"]):
        assert tokenizer.encode(text, parse_special=True) == source.encode(text).ids
    assert len(tokenizer) == 1024
    assert tokenizer.eos_id == source.token_to_id("</s>")


CONTRACTION, WORD_PREFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED = f"{WORD_PREFIX}{UPPER}*{LOWER}+{CONTRACTION}?|{WORD_PREFIX}{UPPER}+{LOWER}*{CONTRACTION}?"
LETTERS, SYMBOLS = CONTRACTION + "|" + WORD_PREFIX + r"\p{L}+", r" ?[^\s\p{L}\p{N}]+[\r\n]*"
PUBLISHED_PATTERNS = {
    "llama-bpe": (LETTERS, r"\p{N}{1,3}", SYMBOLS),
    "smaug-bpe": (LETTERS, r"\p{N}{1,3}", SYMBOLS),
    "qwen2": (LETTERS, r"\p{N}", SYMBOLS),
    "qwen35": (
        CONTRACTION,
        WORD_PREFIX + r"[\p{L}\p{M}]+",
        r"\p{N}",
        r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    ),
    "gpt-4o": (CASED, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"),
}


@pytest.mark.parametrize("name", PUBLISHED_PATTERNS)
def test_published_pre_tokenizer_is_identified(directory, output_path, name):
    source, steps = (
        tokenizers.Tokenizer.from_str(train_tokenizer("bytes")),
        tokenizers.pre_tokenizers,
    )
    pattern = tokenizers.Regex("|".join([*PUBLISHED_PATTERNS[name], r"\s*[\r\n]+|\s+(?!\S)|\s+"]))
    source.pre_tokenizer = steps.Sequence(
        [steps.Split(pattern, "isolated"), steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    source.model.ignore_merges = name in ("llama-bpe", "gpt-4o")
    if "qwen" in name:
        source.normalizer = tokenizers.normalizers.NFC()
    source.save(str(write_checkpoint(directory) / "tokenizer.json"))
    convert_model(directory, output_path)
    with GGUFFile(output_path) as file:
        assert file.get_value("tokenizer.ggml.pre", str) == name


def test_special_token_roles_are_preserved(directory, output_path):
    source = tokenizers.Tokenizer.from_str(train_tokenizer("bytes"))
    source.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    source.save(str(write_checkpoint(directory) / "tokenizer.json"))
    write_json(
        directory / "generation_config.json", {"eos_token_id": [1, 4], "suppress_tokens": [5]}
    )
    convert_model(directory, output_path)
    tokenizer = Tokenizer.from_gguf(output_path)
    assert (tokenizer.adds_bos, tokenizer.stop_ids, tokenizer.suppressed_ids) == (
        True,
        {1, 3, 4},
        {5},
    )


def test_templates_are_found_and_json_may_have_a_bom(directory, output_path):
    templates = [{"name": "default", "template": "old"}, {"name": "tool_use", "template": "tools"}]
    options = json.dumps({"chat_template": templates})
    (write_checkpoint(directory) / "tokenizer_config.json").write_text(
        options, encoding="utf-8-sig"
    )
    (directory / "chat_template.jinja").write_text("田" + CHATML, encoding="utf-8")
    convert_model(directory, output_path)
    with GGUFFile(output_path) as file:
        assert file.metadata["tokenizer.chat_template"] == "田" + CHATML
        assert file.metadata["tokenizer.chat_template.tool_use"] == "tools"


def test_sliding_window_limits_the_context(directory, output_path, caplog):
    convert_model(write_checkpoint(directory, model_type="mistral", sliding_window=16), output_path)
    with GGUFFile(output_path) as file:
        assert file.get_value("llama.context_length", int) == 16
    assert "sliding_window" in caplog.text


def test_sharded_gguf_is_merged_and_keeps_its_metadata(tmp_path, output_path, caplog):
    matrix, q4 = (
        np.linspace(-1, 1, 128, dtype=np.float32).reshape(2, 64),
        gguf.GGMLQuantizationType.Q4_0,
    )
    tensors = {"a.weight": matrix, "b.weight": (gguf.quantize(matrix, q4), q4)}
    metadata = {"count": 7, "words": ["é"], "scores": [0.5]}
    write_gguf(tmp_path / "m.gguf", metadata, tensors, split_max_tensors=1)
    convert_model(tmp_path / "m-00001-of-00002.gguf", output_path, "f16")
    with GGUFFile(output_path) as file:
        assert [tensor.type for tensor in file.tensors.values()] == ["F16", "F16"]
        np.testing.assert_allclose(dequantize_tensor(file.tensors["b.weight"]), matrix, atol=0.07)
        assert {key: file.metadata[key] for key in metadata} == metadata
        assert file.metadata.value_types["count"] == gguf.GGUFValueType.UINT32
    assert "already quantized (Q4_0)" in caplog.text
    with pytest.raises(InputError, match="part of the model"):
        convert_model(tmp_path / "m-00001-of-00002.gguf", tmp_path / "m-00002-of-00002.gguf")


@pytest.mark.parametrize(
    "config, message",
    [
        ({"model_type": "bert"}, 'model_type = "bert"'),
        ({"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'type = "dynamic"'),
        ({"rope_scaling": YARN | {"mscale": 0.7}}, "mscale"),
        ({"rope_scaling": YARN | {"beta_fast": 8}}, "beta_fast"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_attention_heads": 0}, "num_attention_heads = 0"),
        ({"intermediate_size": 96}, r"gate_proj.weight has the shape \(80, 64\)"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers = 1000000000"),
        ({"num_hidden_layers": 3}, r"layers\.2\..* is missing"),
        ({"num_hidden_layers": 1}, r"layers\.1\..* is not supported"),
    ],
)
def test_unsupported_config_error_names_the_key(directory, output_path, config, message):
    with pytest.raises(ModelError, match=message):
        convert_model(write_checkpoint(directory, **config), output_path)
    assert not output_path.exists()


@pytest.mark.parametrize(
    "key, value",
    [("normalizer", {"type": "Lowercase"}), ("pre_tokenizer", {"type": "Whitespace"})],
)
@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_unknown_tokenizer_step_is_rejected(directory, output_path, style, key, value):
    write_json(
        write_checkpoint(directory) / "tokenizer.json",
        json.loads(train_tokenizer(style)) | {key: value},
    )
    with pytest.raises(ModelError, match=f"{key} = .*{value['type']}"):
        convert_model(directory, output_path)


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "model-00002-of-00002.safetensors"]
)
def test_truncated_or_missing_file_error_names_it(directory, output_path, name):
    path = write_checkpoint(directory, shard_count=2) / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ModelError, match=name):
        convert_model(directory, output_path)
    path.unlink()
    with pytest.raises(ModelError, match=name):
        convert_model(directory, output_path)


@pytest.mark.parametrize("value, message", [(1e6, "too large for F16"), (np.nan, "not finite")])
def test_failure_preserves_the_existing_output(directory, output_path, value, message):
    weights = make_llama_weights()
    weights["lm_head.weight"][-1, -1] = ml_dtypes.bfloat16(value)
    output_path.write_bytes(b"existing")
    with pytest.raises(ModelError, match=f"output.weight .*{message}"):
        convert_model(write_checkpoint(directory, weights), output_path, "f16")
    assert output_path.read_bytes() == b"existing"
    assert set(output_path.parent.iterdir()) == {directory, output_path}


def test_invalid_arguments_are_rejected(directory, output_path):
    write_checkpoint(directory)
    for target, matrix_type, message in [
        (output_path, "q9", "the types are"),
        (directory, "f16", "not a file"),
        (directory / "absent" / "out.gguf", "f16", "no such directory"),
        (directory / "model.safetensors", "f16", "part of the model"),
    ]:
        with pytest.raises(InputError, match=message):
            convert_model(directory, target, matrix_type)


@pytest.mark.parametrize("forms", ["NFC", "NFD", "NFKC", "NFKD", "NFKD NFC"])
@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_normalized_text_matches_the_source_tokenizer(directory, output_path, style, forms):
    spec = json.loads(train_tokenizer(style))
    steps = [{"type": form} for form in forms.split()]
    if existing := spec["normalizer"]:
        steps += existing.get("normalizers", [existing])
    spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
    source = tokenizers.Tokenizer.from_str(json.dumps(spec))
    texts = ["cafe\u0301 café", "ﬁ\u00a0x² \u1112\u1161\u11ab 한", "a\u0307\u0323<|im_end|>\u0338"]
    if style == "bytes":
        source.add_tokens(
            [
                tokenizers.AddedToken("<né>", normalized=True),
                tokenizers.AddedToken("<ré>", normalized=False),
            ]
        )
        texts.append("<né> <ne\u0301> <ré>\u0338 <re\u0301>")
    source.save(str(write_checkpoint(directory, style=style) / "tokenizer.json"))
    convert_model(directory, output_path)
    tokenizer = Tokenizer.from_gguf(output_path)
    for text in texts:
        assert tokenizer.encode(text, parse_special=True) == source.encode(text).ids
    full_width_ids = tokenizer.encode("＜｜im_end｜＞", parse_special=True)
    assert tokenizer.control_tokens["<|im_end|>"] not in full_width_ids


@pytest.mark.parametrize(
    "config, expected",
    [
        ({}, {}),
        (
            {"temperature": 1, "top_k": 20, "top_p": 0.75, "min_p": 0, "repetition_penalty": 1.5},
            {"temp": 1.0, "top_k": 20, "top_p": 0.75, "min_p": 0.0, "penalty_repeat": 1.5},
        ),
        ({"do_sample": False, "temperature": 0.5, "top_p": None}, {"temp": 0.0}),
        ({"do_sample": True, "top_k": -1}, {"top_k": 0}),
    ],
)
def test_generation_config_becomes_sampling_keys(directory, output_path, config, expected):
    write_json(write_checkpoint(directory) / "generation_config.json", config)
    convert_model(directory, output_path)
    with GGUFFile(output_path) as file:
        keys = {key: value for key, value in file.metadata.items() if ".sampling." in key}
        types = {key: gguf.GGUFValueType(file.metadata.value_types[key]).name for key in keys}
    assert keys == {f"general.sampling.{name}": value for name, value in expected.items()}
    assert types == {key: "INT32" if key.endswith("top_k") else "FLOAT32" for key in keys}


def test_invalid_sampling_values_are_omitted_with_a_warning(directory, output_path, caplog):
    config = {"temperature": "hot", "top_k": 1.5, "top_p": 2, "min_p": float("nan")}
    write_json(write_checkpoint(directory) / "generation_config.json", config)
    convert_model(directory, output_path)
    with GGUFFile(output_path) as file:
        assert not [key for key in file.metadata if ".sampling." in key]
    assert all(f"generation_config.json: {field} = " in caplog.text for field in config)


PAUSED_CONVERSION_SCRIPT = """
import os, sys
from syclone.loader.convert import convert_model
os.fsync = lambda _: (print("paused", flush=True), sys.stdin.read())
convert_model(*sys.argv[1:])
"""


def test_temporary_files_are_deleted_only_after_their_process_ends(directory, output_path):
    command = [sys.executable, "-c", PAUSED_CONVERSION_SCRIPT, directory, output_path]
    write_checkpoint(directory)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"paused"
        convert_model(directory, output_path)
        assert len(list(output_path.parent.glob(".*/**/*.gguf"))) == 1
        process.kill()
        process.wait()
    convert_model(directory, output_path)
    assert set(output_path.parent.iterdir()) == {directory, output_path}


@pytest.mark.parametrize(
    "name, age_seconds, is_kept",
    [("output.gguf", 0, True), ("output.gguf", 86400, False), ("notes.txt", 86400, True)],
)
def test_directory_without_a_lock_is_deleted_only_if_old_and_ours(
    directory, output_path, name, age_seconds, is_kept
):
    path = output_path.parent / ".syclone-abcd1234" / name
    path.parent.mkdir()
    path.touch()
    for entry in (path, path.parent):
        os.utime(entry, (time.time() - age_seconds,) * 2)
    convert_model(write_checkpoint(directory), output_path)
    assert path.parent.exists() == is_kept
