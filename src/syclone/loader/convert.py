"""`syclone convert`: writes any model as one GGUF file of a chosen type."""

import logging
import os
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from syclone.errors import InputError, ModelError
from syclone.formats.gguf.contents import GGUFContents, PendingTensor
from syclone.formats.gguf.file import GGUFFile, Tensor
from syclone.formats.gguf.writer import FILE_TYPES, write_gguf
from syclone.formats.hf.files import list_checkpoint_files
from syclone.loader.hf_model import read_checkpoint
from syclone.loader.resolve import locate_model

MATRIX_TYPES = tuple(name.lower() for name in FILE_TYPES)

_REGENERATED_KEY_PREFIXES = (
    "general.architecture",
    "general.alignment",
    "general.file_type",
    "general.quantization_version",
    "split.",
)
_log = logging.getLogger(__name__)


def convert_model(
    model: str | os.PathLike[str], output_path: str | os.PathLike[str], matrix_type: str = "f16"
) -> None:
    """Write `model` to `output_path` with matrices of `matrix_type`, one of `MATRIX_TYPES`.

    A GGUF source keeps its metadata, and its shards are merged. An existing file at `output_path`
    is replaced only by a complete result.
    """
    if matrix_type.lower() not in MATRIX_TYPES:
        supported = ", ".join(MATRIX_TYPES)
        raise InputError(f"cannot convert to {matrix_type!r}; the types are {supported}")
    output_path, matrix_type = Path(output_path), matrix_type.upper()
    try:
        if not output_path.parent.is_dir():
            raise InputError(f"cannot write {output_path}: no such directory: {output_path.parent}")
        if output_path.exists() and not output_path.is_file():
            raise InputError(f"cannot write {output_path}: it exists and is not a file")
        source = locate_model(model)
        if source.is_dir():
            _reject_source_overwrite(list_checkpoint_files(source), output_path)
            write_gguf(read_checkpoint(source), output_path, matrix_type)
        else:
            with GGUFFile(source) as file:
                _reject_source_overwrite(file.paths, output_path)
                _warn_if_quantized(file, matrix_type)
                write_gguf(_get_gguf_contents(file), output_path, matrix_type)
    except OSError as error:
        raise InputError(f"cannot write {output_path}: {error.strerror or error}") from error


def _reject_source_overwrite(source_paths: list[Path], output_path: Path) -> None:
    if output_path.exists() and any(output_path.samefile(path) for path in source_paths):
        raise InputError(f"{output_path} is part of the model being converted; use another path")


def _warn_if_quantized(file: GGUFFile, matrix_type: str) -> None:
    if lossy_types := {t.type for t in file.tensors.values() if "Q" in t.type} - {matrix_type}:
        _log.warning(
            "%s is already quantized (%s). The original weights would give a better result.",
            file.path,
            ", ".join(sorted(lossy_types)),
        )


def _get_gguf_contents(file: GGUFFile) -> GGUFContents:
    if not file.tensors:
        raise ModelError(f"{file.path}: the file has no tensors")
    metadata = {}
    for key, value in file.metadata.items():
        value_type = gguf.GGUFValueType(file.metadata.value_types[key])
        # The gguf package cannot write an empty array.
        is_empty_array = value_type == gguf.GGUFValueType.ARRAY and len(value) == 0
        if key.startswith(_REGENERATED_KEY_PREFIXES) or is_empty_array:
            continue
        if isinstance(value, np.ndarray):
            item_type = gguf.GGUFValueType[value.dtype.name.upper()]
            metadata[key] = gguf.GGUFValue(value.tolist(), value_type, item_type)
        elif isinstance(value, list) and not isinstance(value[0], str):
            raise ModelError(f"{file.path}: the nested array {key} cannot be copied")
        else:
            metadata[key] = gguf.GGUFValue(value, value_type)

    previous: Tensor | None = None

    def read_tensor(tensor: Tensor) -> NDArray[np.uint8]:
        """Return the data of `tensor`, keeping only one tensor's pages resident."""
        nonlocal previous
        if previous:
            file.release_pages(previous)
        previous = tensor
        return tensor.data

    tensors = [
        PendingTensor(tensor.name, tensor.type, tensor.shape, partial(read_tensor, tensor))
        for tensor in file.tensors.values()
    ]
    return GGUFContents(file.path, file.get_value("general.architecture", str), metadata, tensors)
