"""Reading valid, sharded and corrupt GGUF files."""

import random
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from support.model_files import write_gguf

from syclone.errors import ModelError
from syclone.formats.gguf.file import GGUFFile
from syclone.formats.gguf.tensor_types import TENSOR_TYPES

Q8_0 = gguf.GGMLQuantizationType.Q8_0
MATRIX = np.arange(192, dtype=np.float32).reshape(3, 64)
TENSORS = {"a": MATRIX, "b": (gguf.quantize(MATRIX, Q8_0), Q8_0), "c": np.ones(8, np.float32)}
METADATA = {
    "count": 7,
    "scale": 0.5,
    "flag": True,
    "name": "Абв 田中",
    "words": ["", "a\0b", "🦙"],
    "numbers": [1, -2, 3],
    "nested": [["x"], ["y", "z"]],
}
OPEN_SCRIPT = """
import sys
import syclone.models.architectures.registry
from syclone.formats.gguf.file import GGUFFile
GGUFFile(sys.argv[1])
print(*sys.modules)
"""


@pytest.fixture
def path(tmp_path):
    directory = tmp_path / "Абв 田中 (x86)"
    directory.mkdir()
    return write_gguf(directory / "model.gguf", METADATA, TENSORS)


@pytest.fixture
def shards(tmp_path):
    write_gguf(tmp_path / "split.gguf", METADATA, TENSORS, split_max_tensors=1)
    return sorted(tmp_path.glob("split-*"))


def pack_string(text):
    return struct.pack("<Q", len(text)) + text


def pack_file(keys=(), tensors=()):
    header = struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(keys))
    return header + b"".join([*keys, *tensors]) + bytes(256)


def pack_key(name, value_type, layout, *values):
    return pack_string(name) + struct.pack(f"<I{layout}", value_type, *values)


def pack_tensor(name=b"t", shape=(8,), type_id=0, offset=0):
    return pack_string(name) + struct.pack(
        f"<I{len(shape)}QIQ", len(shape), *shape, type_id, offset
    )


def test_reads_what_the_gguf_package_writes(path):
    with GGUFFile(path) as file:
        assert (file.path, file.size) == (path, path.stat().st_size)
        assert file.metadata["numbers"].tolist() == [1, -2, 3]
        assert all(file.metadata[k] == v for k, v in METADATA.items() if k != "numbers")
        a, b, _ = file.tensors.values()
        assert (a.name, a.type, a.shape, b.type, b.shape) == ("a", "F32", (3, 64), "Q8_0", (3, 64))
        assert a.data.tobytes() == MATRIX.tobytes()
        assert b.data.tobytes() == TENSORS["b"][0].tobytes()
        assert not a.data.flags.writeable


@pytest.mark.parametrize("unusual", [b"", b"\0" * 9, b"\xf0\x9f", b"\1\2\3", b"a\1\2\3\4\5\6\7\0b"])
def test_bulk_string_decoding_matches_individual_decoding(tmp_path, unusual):
    strings = [unusual, "🦙".encode(), b"x" * 300] * 50 + [unusual]
    array = pack_key(b"k", 9, "IQ", 8, len(strings)) + b"".join(map(pack_string, strings))
    (tmp_path / "m").write_bytes(pack_file([array]))
    with GGUFFile(tmp_path / "m") as file:
        assert file.metadata["k"] == [text.decode("utf-8", "replace") for text in strings]


def test_type_table_matches_the_gguf_package():
    reference = {t.value: (t.name, *sizes) for t, sizes in gguf.GGML_QUANT_SIZES.items()}
    common = reference.keys() & TENSOR_TYPES.keys()
    assert len(common) >= 29
    assert all(TENSOR_TYPES[type_id] == reference[type_id] for type_id in common)


def test_get_value_checks_the_type(path):
    with GGUFFile(path) as file:
        assert file.get_value("count", int) == 7
        assert type(file.get_value("count", float)) is float
        assert file.get_value("absent", int, None) is None
        for name, value_type in [("absent", int), ("flag", int), ("scale", int), ("words", str)]:
            with pytest.raises(ModelError, match=rf"model\.gguf: the key {name} "):
                file.get_value(name, value_type)


def test_custom_alignment_moves_the_data_section(tmp_path):
    header = pack_file([pack_key(b"general.alignment", 4, "I", 512)], [pack_tensor()])
    (tmp_path / "m").write_bytes(header.ljust(512, b"\0") + bytes(range(32)))
    with GGUFFile(tmp_path / "m") as file:
        assert file.tensors["t"].data.tolist() == list(range(32))


def test_tensors_and_metadata_outlive_release_and_close(path):
    with GGUFFile(path) as file:
        tensor = file.tensors["a"]
        file.release_pages(tensor)
    assert tensor.data.tobytes() == MATRIX.tobytes()
    assert file.metadata["words"] == METADATA["words"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_release_and_close_free_resident_memory(tmp_path):
    def count_resident_pages():
        return int(Path("/proc/self/statm").read_text().split()[1])

    path = write_gguf(tmp_path / "big.gguf", tensors={"t": np.ones(1 << 23, np.float32)})
    with GGUFFile(path) as file:
        assert file.tensors["t"].data.sum()
        before = count_resident_pages()
        file.release_pages(file.tensors["t"])
        assert count_resident_pages() < before - 256
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_loading_imports_no_conversion_library(path):
    libraries = {"gguf", "huggingface_hub", "jinja2", "ml_dtypes", "rich", "safetensors"}
    command = [sys.executable, "-c", OPEN_SCRIPT, path]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert libraries.isdisjoint(modules)


def test_shards_are_merged(shards):
    with GGUFFile(shards[0]) as file:
        assert list(file.tensors) == ["a", "b", "c"]
        assert file.size == sum(shard.stat().st_size for shard in shards)
        assert file.tensors["c"].data.view(np.float32).tolist() == [1] * 8


def test_shard_errors_name_the_shard(shards):
    with pytest.raises(ModelError, match="not the first shard; pass split-00001-of-00003"):
        GGUFFile(shards[1])
    shards[2].write_bytes(shards[1].read_bytes())
    with pytest.raises(ModelError, match=r"00003-of-00003.* two shards"):
        GGUFFile(shards[0])
    shards[2].unlink()
    with pytest.raises(ModelError, match=r"00003-of-00003\.gguf: no such file"):
        GGUFFile(shards[0])
    with pytest.raises(ModelError, match="one of 3 shards"):
        GGUFFile(shards[0].rename(shards[0].with_name("renamed.gguf")))


CORRUPT_FILES = {
    "is empty": b"",
    "not a GGUF file": b"<!DOCTYPE html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "version 9": b"GGUF" + struct.pack("<IQQ", 9, 0, 0),
    "claims .* tensors": b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0),
    "claims .* items": pack_file([pack_key(b"k", 9, "IQ", 8, 1 << 60)]),
    "header extends past": pack_file([pack_key(b"k", 9, "IQQ", 8, 2, (1 << 64) - 1)]),
    "unknown value type 13": pack_file([pack_key(b"k", 13, "I", 0)]),
    "key 'k' occurs twice": pack_file([pack_key(b"k", 4, "I", 0)] * 2),
    "nested too deeply": pack_file([pack_key(b"k", 9, "IQ" * 2000, *[9, 1] * 2000)]),
    "power of two": pack_file([pack_key(b"general.alignment", 4, "I", 0)]),
    "tensor 't' occurs twice": pack_file(tensors=[pack_tensor(), pack_tensor(offset=32)]),
    "unknown type 99": pack_file(tensors=[pack_tensor(type_id=99)]),
    "5 dimensions": pack_file(tensors=[pack_tensor(shape=(1,) * 5)]),
    "not a multiple of the Q4_0 block size": pack_file(
        tensors=[pack_tensor(shape=(16, 2), type_id=2)]
    ),
    "truncated .* ends at byte": pack_file(tensors=[pack_tensor(shape=(1 << 32, 1 << 32))]),
    "'t' ends at byte": pack_file(tensors=[pack_tensor(offset=1 << 63)]),
    "not aligned": pack_file(tensors=[pack_tensor(offset=4)]),
    "overlap": pack_file(tensors=[pack_tensor(), pack_tensor(b"u")]),
}


@pytest.mark.parametrize("message", CORRUPT_FILES)
def test_corrupt_file_error_names_the_cause(tmp_path, message):
    (tmp_path / "bad.gguf").write_bytes(CORRUPT_FILES[message])
    with pytest.raises(ModelError, match=rf"bad\.gguf: .*{message}"):
        GGUFFile(tmp_path / "bad.gguf")


def test_missing_file_and_directory_are_rejected(tmp_path):
    with pytest.raises(ModelError, match=r"absent\.gguf: no such file"):
        GGUFFile(tmp_path / "absent.gguf")
    with pytest.raises(ModelError, match="not a file"):
        GGUFFile(tmp_path)


def test_every_truncation_is_rejected(path):
    original = path.read_bytes()
    for size in range(len(original)):
        path.write_bytes(original[:size])
        with pytest.raises(ModelError):
            GGUFFile(path)


def test_mutated_file_loads_or_is_rejected(path):
    original, rng, outcomes = path.read_bytes(), random.Random(0), set()
    for _ in range(3000):
        data = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            offset, width = rng.randrange(500), rng.choice([1, 1, 4, 8])
            value = rng.choice([0, 1, 8, 9, -1, 1 << 31, 1 << 63, rng.getrandbits(64)])
            data[offset : offset + rng.choice([width] * 5 + [0])] = (value % 256**width).to_bytes(
                width, "little"
            )
        path.write_bytes(data)
        try:
            with GGUFFile(path) as file:
                dict(file.metadata)
                assert sum(tensor.data.size for tensor in file.tensors.values()) < len(data)
            outcomes.add("loaded")
        except ModelError as error:
            assert str(error).startswith(str(path))
            outcomes.add("rejected")
    assert outcomes == {"loaded", "rejected"}
