"""Decodes a Leela Chess Zero network file: compression, header and tensor encodings."""

import gzip
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from syclone.errors import ModelError
from syclone.formats.lc0.schema import get_net_class

FloatArray = NDArray[np.float32]

MAX_BYTES = 1 << 30
"""The maximum decompressed size of a network."""

_MAX_VERSION = 0, 33
_MAGIC, _GZIP_MAGIC = b"\x0d\xc0\x01\x00\x00", b"\x1f\x8b"
_MAX_COMPRESSION_RATIO, _RATIO_EXEMPT_BYTES = 100, 16 << 20
"""Weights barely compress, so a large file with a higher ratio is not a network."""
_CHUNK_BYTES = 1 << 20
_ONNX, _DENSE_EMBEDDING = 5, 2
_SWISH, _SQUARED_RELU = 7, 8


def read_net(path: Path) -> Any:
    """Parse the `Net` message at `path`, with its header upgraded to the current format."""
    try:
        net = get_net_class().FromString(_read_decompressed(path))
    except (DecodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ModelError(f"the file is truncated or corrupt ({error})") from error
    except OSError as error:
        raise ModelError(error.strerror) from error
    version = net.min_version.major, net.min_version.minor
    if version > _MAX_VERSION:
        supported, required = ("{}.{}".format(*pair) for pair in (_MAX_VERSION, version))
        raise ModelError(f"the network requires lc0 {required}; syclone supports up to {supported}")
    if not net.HasField("weights"):
        if net.HasField("onnx_model") or net.format.network_format.network == _ONNX:
            raise ModelError("the file has only an ONNX model; use its source network")
        raise ModelError("the file has no weights")
    if net.format.weights_encoding > 1:
        raise ModelError(f"weights encoding {net.format.weights_encoding} is not supported")
    _upgrade_header(net)
    return net


def _read_decompressed(path: Path) -> bytes:
    file_size = path.stat().st_size
    max_bytes = min(MAX_BYTES, _RATIO_EXEMPT_BYTES + _MAX_COMPRESSION_RATIO * file_size)
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
        chunks = [file.read(len(_MAGIC))]
        if chunks != [_MAGIC]:
            raise ModelError("this is not an lc0 network (.pb.gz or .pb)")
        total_bytes = len(_MAGIC)
        while chunk := file.read(_CHUNK_BYTES):
            total_bytes += len(chunk)
            if max(file_size, total_bytes) > max_bytes:
                raise ModelError(f"the file expands to more than its limit of {max_bytes:,} bytes")
            chunks.append(chunk)
    return b"".join(chunks)


def _upgrade_header(net: Any) -> None:
    """Older files omit fields, or use codes whose meaning has since been split."""
    header, weights = net.format.network_format, net.weights
    if not net.format.HasField("network_format"):
        header.input, header.network, header.policy, header.value = 1, 3, 1, 1
    elif header.network in (1, 2):
        header.network, header.policy, header.value = header.network + 2, 1, 1
    elif header.network == 4 and weights.encoder:
        header.network = 6
        if weights.HasField("smolgen_w"):
            header.ffn_activation, header.smolgen_activation = _SQUARED_RELU, _SWISH
    elif header.network == 134:
        header.network = 7
    if header.network == 6 and has_multiple_heads(weights):
        header.network, header.input_embedding = 7, _DENSE_EMBEDDING


def has_multiple_heads(weights: Any) -> bool:
    return bool(weights.HasField("policy_heads") and weights.HasField("value_heads"))


def decode_tensor(message: Any, name: str) -> FloatArray:
    """Return the `Layer` field `name` as a flat fp32 array, which is empty if it is absent."""
    layer = getattr(message, name)
    data, encoding = layer.params, layer.encoding
    if encoding > 4:
        raise ModelError(f"{name} has encoding {encoding}, which is not supported")
    if len(data) % (4 if encoding == 4 else 2):
        raise ModelError(f"{name} has {len(data)} bytes, not a multiple of its element size")
    with np.errstate(all="ignore"):
        if encoding <= 1:
            values = np.frombuffer(data, "<u2").astype(np.float32)
            values *= (layer.max_val - layer.min_val) / 65535
            values += layer.min_val
        elif encoding == 3:
            values = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            values = np.frombuffer(data, "<f2" if encoding == 2 else "<f4").astype(np.float32)
    if not np.isfinite(values).all():
        raise ModelError(f"{name} has values that are not finite")
    return values
