"""A bounds-checked parser for the header of one GGUF file."""

import mmap
import struct
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from syclone.formats.gguf.tensor_types import TENSOR_TYPES

_SCALARS = {
    type_id: struct.Struct("<" + code)
    for type_id, code in {
        0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d",
    }.items()
}  # fmt: skip
_STRING, _ARRAY = 8, 9
_U32, _U64 = _SCALARS[4], _SCALARS[10]
_SEPARATOR, _BULK_DECODE_THRESHOLD = "\1\2\3\4\5\6\7\0", 100

# Far above any real file. They stop a corrupt count in a large file from taking minutes to parse.
_MAX_ENTRIES = 1 << 18
_MAX_ITEMS = 1 << 23
_MAX_NAME_BYTES = 1 << 10
_MAX_VALUE_BYTES = 1 << 28
_MAX_NESTING = 4
_MAX_DIMENSIONS = 4


class HeaderError(Exception):
    """A malformed header. The message is worded to follow the file's path."""


class TruncatedHeaderError(HeaderError):
    """The header extends past the available bytes."""


@dataclass(frozen=True)
class TensorEntry:
    """The location of a tensor. `offset` is in bytes from the start of the data section.

    For an unknown type, `type` is its decimal id and `nbytes` is 0.
    """

    name: str
    type: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int


@dataclass(frozen=True)
class _PackedStrings:
    """A serialized string array. `starts` holds the offset of each string's 8-byte length."""

    data: bytes
    starts: NDArray[np.int64]

    def decode_strings(self) -> list[str]:
        count = len(self.starts)
        # A different count means that some string contains the separator.
        if count > _BULK_DECODE_THRESHOLD and len(strings := self._decode_bulk()) == count:
            return strings
        bounds = pairwise([*self.starts.tolist(), len(self.data)])
        return [self.data[start + 8 : end].decode("utf-8", "replace") for start, end in bounds]

    def _decode_bulk(self) -> list[str]:
        """Replace each length with the separator and decode in one call: several times faster."""
        buffer = np.frombuffer(self.data, np.uint8).copy()
        for offset, byte in enumerate(_SEPARATOR.encode()):
            buffer[offset:][self.starts] = byte
        return str(buffer.data, "utf-8", "replace").split(_SEPARATOR, len(self.starts) + 1)[1:]


class Metadata(Mapping[str, Any]):
    """A file's key-value pairs. String arrays are decoded on first access.

    `value_types` holds the GGUF value type id of each key.
    """

    def __init__(self, values: dict[str, Any], value_types: dict[str, int]) -> None:
        self._values = values
        self.value_types = value_types

    def __getitem__(self, key: str) -> Any:
        value = self._values[key] = _decode_value(self._values[key])
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@dataclass(frozen=True)
class Header:
    """A parsed header. Tensor data starts at byte `data_start` of a file of `size` bytes."""

    metadata: Metadata
    tensors: list[TensorEntry]
    data_start: int
    size: int


def read_header(data: mmap.mmap | bytes, file_size: int | None = None) -> Header:
    """Parse and validate a header, or raise `HeaderError`. The result does not reference `data`.

    Pass `file_size` if `data` is only a prefix of the file.
    """
    parser = _HeaderParser(data)
    parser.read_signature()
    tensor_count = parser.read_count("tensors", _MAX_ENTRIES)
    values: dict[str, Any] = {}
    value_types: dict[str, int] = {}
    for _ in range(parser.read_count("metadata keys", _MAX_ENTRIES)):
        key = parser.read_string(_MAX_NAME_BYTES)
        if key in values:
            raise HeaderError(f"the key {key!r} occurs twice")
        value_types[key] = parser.read_value_type(key)
        values[key] = parser.read_value(key, value_types[key])
    tensors: dict[str, TensorEntry] = {}
    for _ in range(tensor_count):
        tensor = parser.read_tensor_entry()
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            raise HeaderError(f"the tensor {tensor.name!r} occurs twice")

    alignment = values.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise HeaderError("general.alignment is not a power of two")
    data_start = parser.offset + -parser.offset % alignment
    file_size = file_size or len(data)
    header = Header(Metadata(values, value_types), list(tensors.values()), data_start, file_size)
    _check_layout(header, alignment)
    return header


def _check_layout(header: Header, alignment: int) -> None:
    ordered = sorted(header.tensors, key=lambda tensor: (tensor.offset, tensor.nbytes))
    for tensor in reversed(ordered):
        end = header.data_start + tensor.offset + tensor.nbytes
        if end > header.size:
            raise HeaderError(
                f"the file is truncated or corrupt: it has {header.size:,} bytes, "
                f"but the tensor {tensor.name!r} ends at byte {end:,}"
            )
        if tensor.offset % alignment:
            raise HeaderError(f"the tensor {tensor.name!r} is not aligned to {alignment} bytes")
    for first, second in pairwise(ordered):
        if first.offset + first.nbytes > second.offset:
            raise HeaderError(f"the tensors {first.name!r} and {second.name!r} overlap")


def _decode_value(value: Any) -> Any:
    return value.decode_strings() if isinstance(value, _PackedStrings) else value


class _HeaderParser:
    """A cursor over the header."""

    def __init__(self, data: mmap.mmap | bytes) -> None:
        self._data = data
        self.offset = 0

    def read_signature(self) -> None:
        if self._data[:24].startswith(b"version https://git-lfs"):
            raise HeaderError("this is a Git LFS pointer, not a GGUF file; run `git lfs pull`")
        if self._data[:4] != b"GGUF":
            raise HeaderError(f"this is not a GGUF file: it starts with {self._data[:4]!r}")
        self.offset = 4
        version = self._read_scalar(_U32)
        if version in (1 << 24, 2 << 24, 3 << 24):
            raise HeaderError("big-endian GGUF files are not supported")
        if version not in (2, 3):
            raise HeaderError(f"GGUF version {version} is not supported, only 2 and 3")

    def read_count(self, description: str, maximum: int) -> int:
        count: int = self._read_scalar(_U64)
        if count > maximum:
            raise HeaderError(f"the header is corrupt: it claims {count:,} {description}")
        return count

    def read_string(self, maximum: int) -> str:
        size = self.read_count("bytes in a string", maximum)
        return self._read_bytes(size).decode("utf-8", "replace")

    def read_value(self, key: str, value_type: int) -> Any:
        if value_type == _STRING:
            return self.read_string(_MAX_VALUE_BYTES)
        if value_type == _ARRAY:
            return self._read_array(key, 1)
        return self._read_scalar(_SCALARS[value_type])

    def read_tensor_entry(self) -> TensorEntry:
        name = self.read_string(_MAX_NAME_BYTES)
        rank = self._read_scalar(_U32)
        if rank > _MAX_DIMENSIONS:
            raise HeaderError(f"the tensor {name!r} claims {rank:,} dimensions")
        shape = struct.unpack(f"<{rank}Q", self._read_bytes(8 * rank))[::-1]
        type_id, offset = self._read_scalar(_U32), self._read_scalar(_U64)
        tensor_type = TENSOR_TYPES.get(type_id)
        if tensor_type is None:
            return TensorEntry(name, str(type_id), shape, offset, 0)
        if (shape[-1] if shape else 1) % tensor_type.block_size:
            raise HeaderError(
                f"the tensor {name!r} of shape {shape} has a row length that is not a multiple "
                f"of the {tensor_type.name} block size {tensor_type.block_size}"
            )
        return TensorEntry(name, tensor_type.name, shape, offset, tensor_type.count_bytes(shape))

    def read_value_type(self, key: str) -> int:
        value_type: int = self._read_scalar(_U32)
        if value_type not in _SCALARS and value_type not in (_STRING, _ARRAY):
            raise HeaderError(f"the key {key!r} has the unknown value type {value_type}")
        return value_type

    def _read_array(self, key: str, depth: int) -> Any:
        if depth > _MAX_NESTING:
            raise HeaderError(f"the arrays of {key!r} are nested too deeply")
        value_type = self.read_value_type(key)
        count = self.read_count(
            f"items in {key!r}", _MAX_ENTRIES if value_type == _ARRAY else _MAX_ITEMS
        )
        if value_type == _ARRAY:
            return [_decode_value(self._read_array(key, depth + 1)) for _ in range(count)]
        if value_type == _STRING:
            return self._read_strings(key, count)
        item = _SCALARS[value_type]
        return np.frombuffer(self._read_bytes(count * item.size), item.format)

    def _read_strings(self, key: str, count: int) -> _PackedStrings:
        data, unpack_length, end = self._data, _U64.unpack_from, self.offset
        starts = array("q")
        try:
            for _ in range(count):
                starts.append(end)
                end += 8 + unpack_length(data, end)[0]
        except (struct.error, OverflowError):
            raise self._make_truncation_error() from None
        if end - self.offset > _MAX_VALUE_BYTES:
            raise HeaderError(f"the header is corrupt: {key!r} claims {end - self.offset:,} bytes")
        relative_starts = np.frombuffer(starts, np.int64) - self.offset
        return _PackedStrings(self._read_bytes(end - self.offset), relative_starts)

    def _read_scalar(self, layout: struct.Struct) -> Any:
        return layout.unpack(self._read_bytes(layout.size))[0]

    def _read_bytes(self, size: int) -> bytes:
        if self.offset + size > len(self._data):
            raise self._make_truncation_error()
        self.offset += size
        return self._data[self.offset - size : self.offset]

    def _make_truncation_error(self) -> TruncatedHeaderError:
        return TruncatedHeaderError(
            f"the file is truncated or corrupt: its header extends past byte {len(self._data):,}"
        )
