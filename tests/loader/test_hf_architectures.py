"""For each architecture, llama.cpp on the converted file matches `transformers` on its source."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.hf_checkpoints import (
    CONTEXT_LENGTH,
    HF_CONFIGS,
    SLIDING_WINDOW,
    TOKEN_IDS,
    VOCAB_SIZE,
    build_tiny_checkpoint,
    create_hf_model,
)
from support.model_files import load_llama_cpp, write_json

from syclone.errors import ModelError
from syclone.formats.gguf.file import GGUFFile
from syclone.loader.convert import convert_model
from syclone.loader.resolve import resolve_model
from syclone.tokenizer.tokenizer import Tokenizer

pytestmark = pytest.mark.xdist_group("families")

TRUNCATED_YARN = {"rope_scaling": HF_CONFIGS["gpt-oss"]["rope_scaling"] | {"truncate": True}}
LLAMA_CPP_DEVIATIONS = {
    "phi3": {"sliding_window": None},  # It reads Phi-3's window, but disables it.
    "gpt-oss": TRUNCATED_YARN,  # It always rounds the bounds of YaRN's ramp.
    "gpt-oss-mxfp4": TRUNCATED_YARN,
}


def compute_llama_cpp_logits(path):
    """Prefill past the window, then decode from the cache, which is kept in fp32."""
    model = load_llama_cpp(path, n_ctx=CONTEXT_LENGTH, logits_all=True, type_k=0, type_v=0)
    model.eval(TOKEN_IDS[: 3 * SLIDING_WINDOW])
    for id in TOKEN_IDS[3 * SLIDING_WINDOW :]:
        model.eval([id])
    return model.scores[: len(TOKEN_IDS)]


def get_tolerance(name):
    """llama.cpp uses an fp16 GELU table, and multiplies MXFP4 by 8-bit activations."""
    return 0.1 if "mxfp4" in name else 0.03 if "gemma" in name else 1e-4


def read_contents(path):
    with GGUFFile(path) as file:
        keys = {key: np.array(value).tolist() for key, value in file.metadata.items()}
        return keys, {name: (t.type, t.shape, t.data.tobytes()) for name, t in file.tensors.items()}


def copy_checkpoint(source, parent):
    """Copy `source` into `parent` under the same name, which becomes `general.name`."""
    return shutil.copytree(source, parent / source.name, dirs_exist_ok=True)


@pytest.fixture
def convert_edited(tiny_checkpoints, tmp_path):
    """A function that converts a copy of a tiny checkpoint, with edited config or tensors."""

    def convert_copy(name, overrides=(), tensors=None):
        directory = copy_checkpoint(tiny_checkpoints(name).checkpoint, tmp_path)
        config = json.loads(json.dumps(HF_CONFIGS[name]))
        config.get("text_config", config).update(overrides)
        write_json(directory / "config.json", config)
        if tensors:
            file = directory / "model.safetensors"
            save_file(tensors(load_file(tiny_checkpoints(name).checkpoint / file.name)), file)
        convert_model(directory, tmp_path / "out.gguf", "f32")
        return tmp_path / "out.gguf"

    return convert_copy


@pytest.mark.parametrize("name", HF_CONFIGS)
def test_llama_cpp_logits_match_transformers(tiny_checkpoints, name):
    tiny_model = tiny_checkpoints(name)
    if name in LLAMA_CPP_DEVIATIONS:
        adjusted = replace(
            tiny_model, model=create_hf_model(HF_CONFIGS[name] | LLAMA_CPP_DEVIATIONS[name])
        )
        adjusted.model.load_state_dict(tiny_model.model.state_dict())
        assert (
            abs(adjusted.compute_logits(TOKEN_IDS) - tiny_model.compute_logits(TOKEN_IDS)).max()
            > 0.3
        )
        tiny_model = adjusted
    np.testing.assert_allclose(
        compute_llama_cpp_logits(tiny_model.path),
        tiny_model.compute_logits(TOKEN_IDS),
        atol=get_tolerance(name),
    )


@pytest.mark.parametrize("name, layers", [("gemma2", 46), ("gemma3", 62)])
def test_gemma_27b_attention_scale_uses_the_hidden_size(tmp_path, name, layers):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "query_pre_attn_scalar": 8}
    tiny_model = build_tiny_checkpoint(name, tmp_path, num_hidden_layers=layers, **sizes)
    assert (
        np.median(
            abs(compute_llama_cpp_logits(tiny_model.path) - tiny_model.compute_logits(TOKEN_IDS))
        )
        < 0.01
    )


@pytest.mark.parametrize("name", HF_CONFIGS)
def test_config_saved_by_transformers_gives_the_same_file(tiny_checkpoints, tmp_path, name):
    directory = copy_checkpoint(tiny_checkpoints(name).checkpoint, tmp_path)
    (directory / "config.saved.json").replace(directory / "config.json")
    convert_model(directory, tmp_path / "out.gguf", "f32")
    assert read_contents(tmp_path / "out.gguf") == read_contents(tiny_checkpoints(name).path)


@pytest.mark.parametrize("name", ["gemma4-e4b", "gemma4-moe", "gpt-oss-mxfp4", "qwen35moe"])
def test_llama_cpp_reads_quantized_and_cached_conversions(
    tiny_checkpoints, tmp_path, monkeypatch, name
):
    monkeypatch.setenv("SYCLONE_CACHE", str(tmp_path))
    tiny_model, quantized_path = tiny_checkpoints(name), tmp_path / "q8.gguf"
    convert_model(tiny_model.checkpoint, quantized_path, "q8_0")
    expected = compute_llama_cpp_logits(tiny_model.path).ravel()
    for path in (quantized_path, resolve_model(tiny_model.checkpoint)):
        assert np.corrcoef(compute_llama_cpp_logits(path).ravel(), expected)[0, 1] > 0.995
        types = {name: tensor[0] for name, tensor in read_contents(path)[1].items()}
        assert types.get("blk.0.ffn_gate_inp.weight", "F32") == "F32"
        assert (types.get("blk.0.ffn_up_exps.weight") == "MXFP4") == ("mxfp4" in name)


def test_separate_and_stacked_experts_give_the_same_file(tiny_checkpoints, convert_edited):
    separate = load_file(tiny_checkpoints("qwen3moe").checkpoint / "model.safetensors")
    assert "model.layers.0.mlp.experts.7.up_proj.weight" in separate
    stacked = {
        name: w.numpy() for name, w in tiny_checkpoints("qwen3moe").model.state_dict().items()
    }
    assert "model.layers.0.mlp.experts.gate_up_proj" in stacked
    assert read_contents(convert_edited("qwen3moe", tensors=lambda _: stacked)) == read_contents(
        tiny_checkpoints("qwen3moe").path
    )


def test_unused_tensors_are_kept_as_in_published_files(tiny_checkpoints):
    keys, tensors = read_contents(tiny_checkpoints("qwen35").path)
    assert (keys["qwen35.block_count"], keys["qwen35.nextn_predict_layers"]) == (5, 1)
    assert "blk.4.nextn.eh_proj.weight" in tensors
    assert "blk.5.attn_k.weight" in read_contents(tiny_checkpoints("gemma4-e4b").path)[1]


@pytest.mark.parametrize("name", ["llama", "gemma3", "gemma4-moe"])
def test_tokenizer_matches_the_checkpoint(tiny_checkpoints, name):
    tokenizer, text = Tokenizer.from_gguf(tiny_checkpoints(name).path), "a cat  in\nthe 🦙"
    source = pytest.importorskip("tokenizers").Tokenizer
    expected = (
        source.from_file(str(tiny_checkpoints(name).checkpoint / "tokenizer.json")).encode(text).ids
    )
    assert tokenizer.encode(text) == [1, *expected]
    assert load_llama_cpp(tiny_checkpoints(name).path, vocab_only=True).tokenize(text.encode()) == [
        1,
        *expected,
    ]
    tokenizer_model = read_contents(tiny_checkpoints(name).path)[0]["tokenizer.ggml.model"]
    assert tokenizer_model == ("gemma4" if "gemma4" in name else "llama")


def test_phi3_remote_code_is_accepted(tiny_checkpoints, convert_edited):
    code = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    assert read_contents(convert_edited("phi3", {"auto_map": code})) == read_contents(
        tiny_checkpoints("phi3").path
    )


def convert_with_special_token(tiny_model, token, directory):
    """Replace the last token of a checkpoint with `token`, and return the converted tokenizer."""
    shutil.copytree(tiny_model.checkpoint, directory / "tuned")
    added = {str(VOCAB_SIZE - 1): {"content": token, "special": True}}
    write_json(directory / "tuned" / "tokenizer_config.json", {"added_tokens_decoder": added})
    convert_model(directory / "tuned", directory / "out.gguf")
    return Tokenizer.from_gguf(directory / "out.gguf")


def test_phi3_strips_space_after_a_control_token_whatever_its_directory_name(
    tiny_checkpoints, tmp_path
):
    tokenizer = convert_with_special_token(tiny_checkpoints("phi3"), "<|endoftext|>", tmp_path)
    assert tokenizer.encode_parts([2, "\n a"]) == tokenizer.encode_parts([2, "a"])


def test_gemma4_decodes_its_structural_tokens(tiny_checkpoints, tmp_path):
    tokenizer = convert_with_special_token(tiny_checkpoints("gemma4-moe"), "<|channel>", tmp_path)
    assert tokenizer.get_piece(VOCAB_SIZE - 1) == b"<|channel>"


def test_unsupported_sliding_window_limits_the_context(convert_edited):
    keys, _ = read_contents(
        convert_edited("qwen2", {"use_sliding_window": True, "sliding_window": 48})
    )
    assert keys["qwen2.context_length"] == 48


@pytest.mark.parametrize(
    "name, key, value",
    [
        ("qwen2", "head_dim", 64),
        ("qwen3", "attention_bias", True),
        ("qwen3moe", "norm_topk_prob", False),
        ("qwen3moe", "mlp_only_layers", [0]),
        ("qwen3moe", "num_experts_per_tok", 9),
        ("phi3", "partial_rotary_factor", 2.0),
        ("phi3", "head_dim", 32),
        ("gemma2", "query_pre_attn_scalar", 64),
        ("gemma2", "attn_logit_softcapping", None),
        ("gemma2", "tie_word_embeddings", False),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "layer_types", ["full_attention", "chunked_attention"]),
        ("gemma4-dense", "use_bidirectional_attention", "all"),
        ("gemma4-dense", "per_layer_config", {"0": {"head_dim": 64}}),
        ("gemma4-e2b", "num_kv_shared_layers", 3),
        ("gemma4-e2b", "hidden_activation", "relu"),
        ("gpt-oss", "swiglu_limit", 10.0),
        ("gpt-oss", "layer_types", ["full_attention"]),
        ("qwen35", "linear_value_head_dim", 64),
        ("qwen35", "linear_num_value_heads", 3),
    ],
)
def test_unsupported_config_value_error_names_the_key(convert_edited, name, key, value):
    with pytest.raises(ModelError, match=key):
        convert_edited(name, {key: value})


@pytest.mark.parametrize(
    "name, scaling, message",
    [
        ("gpt-oss", {"truncate": True}, "truncate"),
        ("qwen3-yarn", {"truncate": False}, "truncate"),
        ("qwen3-yarn", {"rope_type": "llama3"}, "rope_type"),
        ("phi3-long", {"long_factor": [1.0]}, "long_factor"),
        ("phi3-long", {"short_factor": [0] * 12}, "short_factor"),
    ],
)
def test_unsupported_rope_scaling_error_names_the_key(convert_edited, name, scaling, message):
    with pytest.raises(ModelError, match=message):
        convert_edited(name, {"rope_scaling": HF_CONFIGS[name]["rope_scaling"] | scaling})
