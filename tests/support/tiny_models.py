"""Random tensors and tiny Llama models, written with the `gguf` package."""

import itertools

import gguf
import numpy as np
from gguf import GGMLQuantizationType as GGMLType

SCALE_OFFSETS = {
    "Q8_0": (0,),
    "Q4_0": (0,),
    "Q4_1": (0, 2),
    "Q5_0": (0,),
    "Q5_1": (0, 2),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
    **dict.fromkeys(("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), (0,)),
    **dict.fromkeys(("IQ4_NL", "IQ4_XS"), (0,)),
    **dict.fromkeys(("IQ1_M", "MXFP4", "NVFP4"), ()),  # See `_set_scales`.
}
"""The byte offsets of a block's fp16 scales, by tensor type. Any other byte may be random."""
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def make_random_rows(rng, type_name, row_count, column_count):
    """Return the GGUF bytes of a random matrix, by row. Its variance is near 1 / `column_count`."""
    if type_name not in SCALE_OFFSETS:
        values = rng.standard_normal((row_count, column_count), np.float32) * column_count**-0.5
        return gguf.quantize(values, GGMLType[type_name]).view(np.uint8)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[GGMLType[type_name]]
    blocks = rng.integers(0, 256, (row_count * column_count // block_size, block_bytes), np.uint8)
    scale_shape = (len(blocks), len(SCALE_OFFSETS[type_name]) or 1)
    scales = rng.uniform(0.5, 1, scale_shape) * rng.choice([-1, 1], (len(blocks), 1))
    _set_scales(blocks, type_name, scales)
    _set_scales(
        blocks, type_name, scales * column_count**-0.5 / dequantize_rows(blocks, type_name).std()
    )
    return blocks.reshape(row_count, -1)


def _set_scales(blocks, type_name, scales):
    """Encode `scales`, [block, scale], into `blocks` in place."""
    if type_name == "MXFP4":
        blocks[:, :1] = np.round(127 + np.log2(abs(scales)))
    elif type_name == "NVFP4":
        blocks[:, :4] = gguf.quants.NVFP4.fp32_to_ue4m3(abs(scales) * [0.7, 1.4, 1, 2])
    elif type_name == "IQ1_M":
        nibbles = scales.astype(np.float16).view(np.uint16) >> [0, 4, 8, 12] & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        blocks.view(np.float16)[:, [offset // 2 for offset in SCALE_OFFSETS[type_name]]] = scales


def dequantize_rows(rows, type_name):
    return gguf.dequantize(rows, GGMLType[type_name]).astype(np.float64)


def write_llama(
    path,
    tensor_types=("F32",),
    *,
    layer_count=2,
    hidden_size=96,
    head_count=4,
    kv_head_count=2,
    head_dim=32,
    intermediate_size=160,
    vocab_size=301,
    tie_embeddings=False,
    with_bias=False,
    metadata=None,
    edit_tensors=None,
    architecture="llama",
):
    """Write a Llama with random weights to `path`, and return `path`.

    Its matrices cycle through `tensor_types`. `metadata` adds or overrides GGUF keys, given without
    the architecture prefix. `edit_tensors` may modify the mapping of tensor name to (data, type
    name) before it is written.
    """
    rng = np.random.default_rng(1)
    shapes = {"token_embd": (vocab_size, hidden_size), "output_norm": (hidden_size,)}
    if not tie_embeddings:
        shapes["output"] = (vocab_size, hidden_size)
    for layer_index in range(layer_count):
        layer_shapes = {
            "attn_norm": (hidden_size,),
            "attn_q": (head_count * head_dim, hidden_size),
            "attn_k": (kv_head_count * head_dim, hidden_size),
            "attn_v": (kv_head_count * head_dim, hidden_size),
            "attn_output": (hidden_size, head_count * head_dim),
            "ffn_norm": (hidden_size,),
            "ffn_gate": (intermediate_size, hidden_size),
            "ffn_up": (intermediate_size, hidden_size),
            "ffn_down": (hidden_size, intermediate_size),
        }
        shapes |= {f"blk.{layer_index}.{name}": shape for name, shape in layer_shapes.items()}
    tensors, type_cycle = {}, itertools.cycle(tensor_types)
    for name, shape in shapes.items():
        if len(shape) == 1:
            tensors[f"{name}.weight"] = rng.uniform(0.5, 1.5, shape).astype(np.float32), "F32"
            continue
        type_name = next(type_cycle)
        tensors[f"{name}.weight"] = make_random_rows(rng, type_name, *shape), type_name
        if with_bias and name.startswith("blk"):
            tensors[f"{name}.bias"] = rng.normal(0, 0.3, shape[0]).astype(np.float32), "F32"
    if edit_tensors:
        edit_tensors(tensors)

    writer = gguf.GGUFWriter(path, architecture)
    default_metadata = {
        "context_length": 2048,
        "block_count": layer_count,
        "embedding_length": hidden_size,
        "feed_forward_length": intermediate_size,
        "attention.head_count": head_count,
        "attention.head_count_kv": kv_head_count,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    setters = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in (default_metadata | (metadata or {})).items():
        setters[type(value)](f"{architecture}.{key}", value)
    add_vocabulary(writer, vocab_size)
    for name, (data, type_name) in tensors.items():
        writer.add_tensor(
            name, data, raw_dtype=GGMLType[type_name] if data.dtype == np.uint8 else None
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_vocabulary(writer, vocab_size):
    """Add `vocab_size` placeholder tokens and a chat template to a `GGUFWriter`."""
    add_placeholder_tokens(writer, vocab_size)
    writer.add_chat_template(CHAT_TEMPLATE)


def add_placeholder_tokens(writer, vocab_size):
    """Add a SentencePiece vocabulary: 3 special tokens, 256 byte tokens and numbered words."""
    token_types = gguf.TokenType
    tokens = [
        ("<unk>", token_types.UNKNOWN),
        ("<s>", token_types.CONTROL),
        ("</s>", token_types.CONTROL),
    ]
    tokens += [(f"<0x{byte:02X}>", token_types.BYTE) for byte in range(256)]
    tokens += [(f"\u2581w{i}", token_types.NORMAL) for i in range(vocab_size - len(tokens))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([token_type for _, token_type in tokens])
    writer.add_token_scores([0.0] * vocab_size)
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
