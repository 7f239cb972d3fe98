"""Opens a model's keys and tensor shapes without reading or downloading its weights."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import override

import numpy as np
from numpy.typing import NDArray

from syclone.errors import ModelError
from syclone.formats.gguf.file import GGUFFile
from syclone.formats.gguf.header import Header, TensorEntry, read_header
from syclone.formats.hf.weights import StoredTensor
from syclone.loader.model_cache import find_cached_model
from syclone.loader.resolve import locate_model, parse_hub_name

_FILLER_SIZE = 1 << 24
_FILLER_BYTE = 0x3F
"""Repeated, this byte encodes a value near 1 in each float type."""


class UnconvertibleError(ModelError):
    """A checkpoint exists but cannot be converted to GGUF."""


class GGUFMetadata(GGUFFile):
    """A header-only GGUF model, whose tensors hold filler bytes.

    `load_header` returns the header of the shard at a path.
    """

    def __init__(self, path: Path, load_header: Callable[[Path], Header]) -> None:
        self._load_header = load_header
        self._filler = np.full(_FILLER_SIZE, _FILLER_BYTE, np.uint8)
        super().__init__(path, check_types=False)

    @override
    def _read_header(self, path: Path) -> Header:
        return self._load_header(path)

    @override
    def _map_tensor(self, entry: TensorEntry, offset: int) -> NDArray[np.uint8]:
        if entry.nbytes <= _FILLER_SIZE:  # Vectors must be contiguous, to be viewed as floats.
            return self._filler[: entry.nbytes]
        return np.broadcast_to(self._filler[:1], entry.nbytes)


def open_metadata(model: str | os.PathLike[str]) -> GGUFFile:
    """Open the GGUF file that loading `model` would use, or only its header if it is not on disk.

    Tensor types are not checked.
    """
    if (name := parse_hub_name(model)) and not find_cached_model(*name):
        return _fetch_hub_metadata(*name)
    source = locate_model(model)
    if source.is_dir():
        return _read_checkpoint_metadata(source, source)
    return GGUFFile(source, check_types=False)


def _read_checkpoint_metadata(
    display_path: Path, directory: Path, tensors: dict[str, StoredTensor] | None = None
) -> GGUFMetadata:
    from syclone.formats.gguf.writer import serialize_header
    from syclone.loader.hf_model import read_checkpoint

    try:
        contents = read_checkpoint(directory, tensors)
    except ModelError as error:
        raise UnconvertibleError(str(error)) from error
    return GGUFMetadata(display_path, lambda _: read_header(*serialize_header(contents)))


def _fetch_hub_metadata(repository: str, quant: str | None) -> GGUFMetadata:
    from syclone.loader.hub import HubModel, find_cached_checkpoint, translate_hub_errors

    try:
        with translate_hub_errors(repository):
            model = HubModel.fetch_listing(repository, quant)
    except ModelError:
        # Loading has the same fallback.
        if quant is None and (directory := find_cached_checkpoint(repository)):
            return _read_checkpoint_metadata(directory, directory)
        raise
    with translate_hub_errors(repository):
        if not model.is_checkpoint:
            names = {Path(repository, name): name for name in model.weight_files}
            return GGUFMetadata(next(iter(names)), lambda path: model.fetch_header(names[path]))
        directory, tensors = model.download_config_files(), model.fetch_tensor_list()
    return _read_checkpoint_metadata(Path(repository), directory, tensors)
