"""A memory-mapped GGUF model, in one file or several shards."""

import mmap
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from syclone.errors import ModelError
from syclone.formats.gguf.header import Header, HeaderError, Metadata, TensorEntry, read_header
from syclone.formats.gguf.shards import get_shard_names

_Required = Enum("_Required", "REQUIRED")
_TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", str: "a string", bool: "true or false"}


@dataclass(frozen=True, eq=False)
class Tensor:
    """A stored tensor. `shape` is in NumPy order, and `data` is a read-only view of the file."""

    name: str
    type: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8] = field(repr=False)


class GGUFFile:
    """The metadata and tensors of a model. For a sharded model, `path` is the first shard.

    In `metadata`, arrays of numbers are NumPy arrays and arrays of strings are lists. It stays
    readable after `close`. `paths` lists every shard, and `size` is their total in bytes.
    """

    def __init__(self, path: str | os.PathLike[str], check_types: bool = True) -> None:
        self.path = Path(path)
        self.paths: list[Path] = []
        self.size = 0
        self.tensors: dict[str, Tensor] = {}
        self._maps: list[mmap.mmap] = []
        self._tensor_locations: dict[str, tuple[mmap.mmap, int]] = {}
        try:
            self.metadata = self._add_shard(self.path)
            self._add_remaining_shards()
            if check_types:
                self.check_types()
        except BaseException:
            self.close()
            raise

    @overload
    def get_value[Scalar: (int, float, str, bool)](
        self, key: str, value_type: type[Scalar]
    ) -> Scalar: ...
    @overload
    def get_value[Scalar: (int, float, str, bool), Default](
        self, key: str, value_type: type[Scalar], default: Default
    ) -> Scalar | Default: ...
    def get_value(self, key: str, value_type: type[Any], default: Any = _Required.REQUIRED) -> Any:
        """Return the value of `key`, which must be a `value_type`. An int is a valid float."""
        if key not in self.metadata:
            if default is _Required.REQUIRED:
                raise ModelError(f"{self.path}: the key {key} is missing")
            return default
        value = self.metadata[key]
        if type(value) is value_type or (value_type is float and type(value) is int):
            return value_type(value)
        expected = _TYPE_DESCRIPTIONS[value_type]
        actual = _TYPE_DESCRIPTIONS.get(type(value), "an array")
        raise ModelError(f"{self.path}: the key {key} must be {expected}, not {actual}")

    def check_types(self) -> None:
        """Reject any tensor whose type, and therefore size, is unknown."""
        for name, tensor in self.tensors.items():
            if tensor.type.isdecimal():
                raise ModelError(
                    f"{self.path}: the tensor {name!r} has the unknown type {tensor.type}"
                )

    def release_pages(self, tensor: Tensor) -> None:
        """Drop a tensor's pages from this process's resident set. It can still be read."""
        # Windows has no madvise. It trims clean mapped pages under memory pressure.
        if sys.platform != "win32" and tensor.data.size:
            data, offset = self._tensor_locations[tensor.name]
            page_offset = offset % mmap.PAGESIZE
            data.madvise(mmap.MADV_DONTNEED, offset - page_offset, page_offset + tensor.data.size)

    def close(self) -> None:
        """Unmap the file. A tensor that is still referenced keeps its shard mapped."""
        self.tensors = {}
        self._tensor_locations.clear()
        while self._maps:
            with suppress(BufferError):
                self._maps.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add_shard(self, path: Path) -> Metadata:
        """Add one shard's tensors and return its metadata."""
        try:
            header = self._read_header(path)
        except HeaderError as error:
            raise ModelError(f"{path}: {error}") from None
        for entry in header.tensors:
            if entry.name in self.tensors:
                raise ModelError(f"{path}: the tensor {entry.name!r} occurs in two shards")
            data = self._map_tensor(entry, header.data_start + entry.offset)
            self.tensors[entry.name] = Tensor(entry.name, entry.type, entry.shape, data)
        self.paths.append(path)
        self.size += header.size
        return header.metadata

    def _read_header(self, path: Path) -> Header:
        self._maps.append(_map_file(path))
        return read_header(self._maps[-1])

    def _map_tensor(self, entry: TensorEntry, offset: int) -> NDArray[np.uint8]:
        """Return a view of a tensor's bytes, at `offset` in the most recently opened shard."""
        self._tensor_locations[entry.name] = self._maps[-1], offset
        return np.frombuffer(self._maps[-1], np.uint8, entry.nbytes, offset)

    def _add_remaining_shards(self) -> None:
        shard_count = self.get_value("split.count", int, 1)
        if shard_count <= 1:  # a merged file stores 0
            return
        names = get_shard_names(self.path.name)
        if len(names) != shard_count:
            raise ModelError(
                f"{self.path}: this is one of {shard_count} shards, which are located by name; "
                f"the first must end in -00001-of-{shard_count:05}.gguf"
            )
        if self.get_value("split.no", int) != 0:
            raise ModelError(f"{self.path}: this is not the first shard; pass {names[0]}")
        for index, name in enumerate(names[1:], 1):
            path = self.path.with_name(name)
            actual = self._add_shard(path).get("split.no")
            if type(actual) is not int or actual != index:
                raise ModelError(f"{path}: this is not shard {index + 1} of {shard_count}")
        expected = self.get_value("split.tensors.count", int)
        if len(self.tensors) != expected:
            raise ModelError(
                f"{self.path}: the shards have {len(self.tensors)} tensors instead of {expected}"
            )


def _map_file(path: Path) -> mmap.mmap:
    try:
        if not path.is_file():
            raise ModelError(f"{path}: {'this is not a file' if path.exists() else 'no such file'}")
        if path.stat().st_size == 0:
            raise ModelError(f"{path}: the file is empty")
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from error
