"""Writes a GGUF file atomically, one tensor at a time, converting matrices to a chosen type."""

import math
import os
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import Progress

from syclone.errors import ModelError
from syclone.formats.gguf.contents import GGUFContents, PendingTensor
from syclone.utils.temporary_directory import create_temporary_directory

FILE_TYPES = {
    "F32": gguf.LlamaFileType.ALL_F32,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "Q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
}
# Small matrices that llama.cpp requires in F32, or that are too sensitive to rounding.
_F32_NAME_PARTS = ("norm", "ffn_gate_inp", "ssm_conv1d", "position_embd")
_CHUNK_VALUE_COUNT = 1 << 22

type _TypedTensors = list[tuple[PendingTensor, str]]
"""Each tensor with the type that it is stored as."""


def write_gguf(contents: GGUFContents, output_path: Path, matrix_type: str | None) -> None:
    """Write `contents` with matrices of `matrix_type`, a key of `FILE_TYPES` or None to keep them.

    On any failure, `output_path` is left unchanged.
    """
    with create_temporary_directory(output_path.parent) as directory:
        temporary_path = directory / "output.gguf"
        with closing(gguf.GGUFWriter(temporary_path, contents.architecture)) as writer:
            tensors = _write_header(writer, contents, matrix_type)
            _write_tensors(writer, tensors, contents.source_path)
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(output_path)


def serialize_header(contents: GGUFContents) -> tuple[bytes, int]:
    """Return the header and file size that `matrix_type=None` would give. Reads no tensor."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "header.gguf")
        with closing(gguf.GGUFWriter(path, contents.architecture)) as writer:
            tensors = _write_header(writer, contents, None)
        header = path.read_bytes()
    sizes = len(header), *(_count_bytes(tensor.shape, type_name) for tensor, type_name in tensors)
    return header, sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes)


def _write_header(
    writer: gguf.GGUFWriter, contents: GGUFContents, matrix_type: str | None
) -> _TypedTensors:
    names = {tensor.name for tensor in contents.tensors}
    lm_head = "output.weight" if "output.weight" in names else "token_embd.weight"
    tensors = [(t, _select_type(t, matrix_type, t.name == lm_head)) for t in contents.tensors]

    for key, value in contents.metadata.items():
        writer.add_key_value(key, value.value, value.type, value.sub_type)
    if any(type_name == "MXFP4" for _, type_name in tensors):
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_MXFP4_MOE)
    else:
        _, largest_type = max(tensors, key=lambda item: _count_bytes(item[0].shape, item[1]))
        writer.add_file_type(FILE_TYPES[matrix_type or largest_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for tensor, type_name in tensors:
        size = _count_bytes(tensor.shape, type_name)
        ggml_type = gguf.GGMLQuantizationType[type_name]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return tensors


def _write_tensors(writer: gguf.GGUFWriter, tensors: _TypedTensors, source_path: Path) -> None:
    with Progress(console=Console(stderr=True), redirect_stdout=False) as progress:
        total_bytes = sum(_count_bytes(tensor.shape, type_name) for tensor, type_name in tensors)
        task = progress.add_task("Converting", total=total_bytes)
        for tensor, type_name in tensors:
            if type_name == tensor.type:
                data = tensor.read()
            else:
                data = _requantize_tensor(tensor, type_name, source_path)
            writer.write_tensor_data(data)
            progress.advance(task, data.nbytes)


def _select_type(tensor: PendingTensor, matrix_type: str | None, is_lm_head: bool) -> str:
    is_matrix = len(tensor.shape) > 1 and tensor.name.endswith(".weight")
    if not is_matrix or any(part in tensor.name for part in _F32_NAME_PARTS):
        return "F32" if tensor.type in ("F16", "BF16") else tensor.type
    # MXFP4 weights are trained in that type, so any other is larger, less accurate, or both.
    if matrix_type is None or tensor.type == "MXFP4":
        return tensor.type
    if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[matrix_type]][0]:
        return "F16"
    # Quantization error in the LM head reaches the logits directly.
    return "Q8_0" if is_lm_head and matrix_type == "Q4_0" else matrix_type


def _count_bytes(shape: tuple[int, ...], type_name: str) -> int:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    return math.prod(shape) // block_size * block_bytes


def _requantize_tensor(
    tensor: PendingTensor, type_name: str, source_path: Path
) -> NDArray[np.uint8]:
    """Convert `tensor` to `type_name` in chunks of rows, so that it is never all in fp32."""
    source_type = gguf.GGMLQuantizationType[tensor.type]
    target_type = gguf.GGMLQuantizationType[type_name]
    row_shape = tensor.shape[-1:] or (1,)
    rows = tensor.read().reshape(-1, _count_bytes(row_shape, tensor.type))
    result = np.empty((len(rows), _count_bytes(row_shape, type_name)), np.uint8)
    chunk_rows = max(1, _CHUNK_VALUE_COUNT // row_shape[0])
    label = f"{source_path}: the tensor {tensor.name}"
    for start in range(0, len(rows), chunk_rows):
        try:
            values: NDArray[Any] = gguf.dequantize(rows[start : start + chunk_rows], source_type)
        except NotImplementedError:
            raise ModelError(
                f"{label} has type {tensor.type}, which cannot be dequantized"
            ) from None
        if not np.isfinite(values).all():
            raise ModelError(f"{label} has values that are not finite")
        # A block scale may be too small to invert. It is then stored as zero, which is correct.
        with np.errstate(all="ignore"):
            quantized = gguf.quantize(values, target_type).view(np.uint8)
            exceeds_fp16 = np.abs(values).max() > 65504
            if exceeds_fp16 and not np.isfinite(gguf.dequantize(quantized, target_type)).all():
                raise ModelError(f"{label} has values too large for {type_name}; use bf16 or f32")
        result[start : start + chunk_rows] = quantized
    return result
