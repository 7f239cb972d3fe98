"""What published files have and tiny models lack: full dimensions, and other converters' keys."""

import math
from dataclasses import replace

import gguf
import numpy as np
import pytest
from support.gguf_generator import MODEL_SHAPES, build_metadata, iterate_typed_tensors

from syclone.devices.backends.compile_only import create_compile_only_device, get_collected_launches
from syclone.engine.config import LoadConfig
from syclone.engine.executor.placement import assign_layers
from syclone.errors import ModelError
from syclone.formats.gguf.file import GGUFFile, Tensor
from syclone.models.architectures.registry import build_model


def make_placeholder_file(name, metadata=None, layer_count=2):
    """Return a `GGUFFile` of the shape `MODEL_SHAPES[name]` whose matrices occupy no memory.

    `metadata` adds or overrides GGUF keys. A value of None removes the key.
    """
    shape, file = MODEL_SHAPES[name].with_layer_count(layer_count), GGUFFile.__new__(GGUFFile)
    file.path, file.tensors, file.metadata = name, {}, {"general.architecture": shape.architecture}
    for key, value in (build_metadata(shape) | (metadata or {})).items():
        if value is not None:
            stored_value = np.array(value) if type(value) is list else value
            file.metadata[f"{shape.architecture}.{key}"] = stored_value
    for tensor_name, dims, tensor_type in iterate_typed_tensors(shape, "Q4_K_M"):
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
        data = np.broadcast_to(np.uint8(0), math.prod(dims) // block_size * block_bytes)
        if tensor_type.name == "F32":
            data = np.ones(math.prod(dims), np.float32).view(np.uint8)
        file.tensors[tensor_name] = Tensor(tensor_name, tensor_type.name, dims, data)
    return file


def plan_runners(file, target, context_length=1024, sequences=8, **options):
    config = LoadConfig(
        device=create_compile_only_device(target),
        ctx_size=context_length,
        sequences=sequences,
        **options,
    )
    return assign_layers(build_model(file), config)


@pytest.mark.parametrize("target", ["sm_90", "sm_80", "bmg-g21"])
@pytest.mark.parametrize("name", ["qwen35-35b-a3b", "qwen3-30b-a3b", "gemma4-26b-a4b"])
def test_batch_may_have_far_fewer_assignments_than_experts(name, target):
    (runner,) = plan_runners(make_placeholder_file(name, layer_count=1), target)
    runner.warm_up()
    assert any("compute_mma_gemm" in key for key in get_collected_launches(runner.device))


@pytest.mark.parametrize(
    ("name", "key", "accepted", "rejected"),
    [
        ("qwen3-30b-a3b", "expert_shared_feed_forward_length", 0, 512),
        ("qwen2-1.5b", "use_parallel_residual", True, None),
        ("llama3-1b", "attention.causal", True, False),
        ("llama3-1b", "attention.layer_norm_epsilon", 1e-5, None),
        ("gpt-oss-20b", "rope.scaling.yarn_ext_factor", 1.0, 0.5),
        ("gemma4-e4b", "expert_feed_forward_length", 0, None),
    ],
)
def test_key_is_rejected_only_if_its_value_changes_the_result(name, key, accepted, rejected):
    assert len(build_model(make_placeholder_file(name, {key: accepted})).blocks) == 2
    if rejected is not None:
        with pytest.raises(ModelError, match=key):
            build_model(make_placeholder_file(name, {key: rejected}))


@pytest.mark.parametrize(
    ("metadata", "bases", "factor"),
    [
        ({"mm.tokens_per_image": 256, "vision.patch_size": 14}, (1e4, 1e6), 8),
        ({"vision.block_count": 27, "rope.scaling.factor": 2.0}, (1e4, 1e6), 2),
        ({"rope.local.freq_base": 2e4, "rope.global.freq_base": 5e5}, (2e4, 5e5), 1),
    ],
)
def test_gemma3_with_a_vision_tower_and_missing_keys(metadata, bases, factor):
    rope_keys = "rope.freq_base", "rope.scaling.type", "rope.scaling.factor"
    removed_keys = dict.fromkeys([*rope_keys, "attention.layer_norm_rms_epsilon"])
    file = make_placeholder_file("gemma3-4b", removed_keys | metadata, layer_count=6)
    for name in ("v.post_layernorm.weight", "mm.mm_soft_emb_norm.weight"):
        file.tensors[name] = file.tensors["output_norm.weight"]
    decoder = build_model(file)
    assert decoder.final_norm.epsilon == 1e-6
    for block, base, divisor in zip(decoder.blocks[4:], bases, (1, factor), strict=True):
        expected = base ** (-np.arange(128) / 128) / divisor
        np.testing.assert_allclose(block[0].rope.frequencies.values, expected, 1e-6)


def test_kv_shared_layer_rejects_a_fused_qkv_tensor():
    file = make_placeholder_file("gemma4-e4b", layer_count=12)
    query_tensor = file.tensors.pop("blk.10.attn_q.weight")
    file.tensors["blk.10.attn_qkv.weight"] = replace(query_tensor, shape=(3072, 2560))
    with pytest.raises(ModelError, match=r"blk\.10\.attn_q\.weight is missing"):
        build_model(file)


def test_sizes_may_be_numpy_integers():
    context_length, sequences, cache_size = np.array([64, 3, 640])
    (runner,) = plan_runners(
        make_placeholder_file("llama3-1b"),
        "sm_80",
        context_length,
        sequences,
        cache_size=cache_size,
    )
    config = runner.config
    assert (config.context_length, config.max_sequences, config.page_count) == (64, 3, 20)
