"""Resolving paths and hub names to GGUF files, against a fake hub on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import unquote, urlsplit

import ml_dtypes
import numpy as np
import pytest
from filelock import FileLock
from support.model_files import make_llama_weights, write_checkpoint, write_gguf
from support.servers import wait_until

from syclone.errors import ModelError
from syclone.formats.gguf.file import GGUFFile
from syclone.loader import integrity
from syclone.loader.resolve import resolve_model

COMMIT = "a" * 40
# The hub client reads HF_ENDPOINT once, at import, so each use needs a new process.
RESOLVE_SCRIPT = """
import sys
from syclone.errors import Error
from syclone.loader.resolve import resolve_model
try:
    print(resolve_model(sys.argv[1]))
except Error as error:
    sys.exit(str(error))
print(*{"gguf", "huggingface_hub", "rich", "safetensors"} & sys.modules.keys())
"""
METADATA_SCRIPT = """
import sys
from syclone.loader.metadata import open_metadata
file = open_metadata(sys.argv[1])
print([file.size, len(file.tensors)])
"""


class FakeHubHandler(BaseHTTPRequestHandler):
    """Serves `server.files` as the repository owner/repo."""

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path, self.headers["Range"]))
        if "/owner/repo" not in path:
            self.send_body(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path:
            self.send_file(hub.files[path.split("/", 5)[5]])
        elif "/tree/" in path:
            tree = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for name, data in hub.files.items()
            ]
            self.send_body(200, json.dumps(tree).encode())
        else:
            siblings = [{"rfilename": name} for name in hub.files]
            info = {"id": "owner/repo", "sha": COMMIT, "siblings": siblings}
            self.send_body(200, json.dumps(info).encode())

    do_HEAD = do_GET

    def send_file(self, data):
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if byte_range := self.headers["Range"]:
            start, last = byte_range.removeprefix("bytes=").split("-")
            start, last = int(start), min(int(last or len(data)), len(data) - 1)
            headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
            self.send_body(206, data[start : last + 1], headers)
        elif self.server.truncate_at and self.command == "GET":
            self.send_body(200, data[: self.server.truncate_at], headers)
        else:
            self.send_body(200, data, headers)

    def send_body(self, status, body, headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SYCLONE_CACHE", str(tmp_path / "cache 田中"))
    return tmp_path / "cache 田中"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        server.files, server.requests, server.truncate_at = {}, [], None
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            if name != "HF_HUB_DISABLE_SYMLINKS":
                monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def start_resolve_process(model):
    command = [sys.executable, "-X", "utf8", "-c", RESOLVE_SCRIPT, model]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8"
    )


def resolve_in_subprocess(model):
    """Return the resolved path, and the slow-to-import modules that were loaded."""
    output, errors = start_resolve_process(model).communicate()
    assert output, errors
    path, heavy_modules = output.splitlines()
    return Path(path), heavy_modules


def get_resolve_error(model):
    output, errors = start_resolve_process(model).communicate()
    assert not output
    assert "Traceback" not in errors
    return errors


def test_gguf_file_resolves_from_its_path_or_directory(tmp_path):
    path = write_gguf(tmp_path / "one.gguf")
    write_gguf(tmp_path / "mmproj-one.gguf")
    assert resolve_model(path) == resolve_model(str(path)) == resolve_model(tmp_path) == path
    write_gguf(tmp_path / "two.gguf")
    with pytest.raises(ModelError, match=r"one\.gguf, two\.gguf"):
        resolve_model(tmp_path)


@pytest.mark.parametrize("model", ["llama3:8b", "https://example.com/owner/repo"])
def test_foreign_model_name_error_shows_the_hub_syntax(model):
    with pytest.raises(ModelError, match="is written owner/repo"):
        resolve_model(model)


@pytest.mark.parametrize(
    "model", ["typo", "dir/typo.gguf", "models/typo", "./typo", "/a/typo", "a/b/c", Path("a/b")]
)
def test_mistyped_path_is_not_treated_as_a_hub_name(tmp_path, monkeypatch, model):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("syclone.loader.resolve.ensure_downloaded", pytest.fail)
    with pytest.raises(ModelError, match=r"no such file or directory$"):
        resolve_model(model)


def test_directory_without_a_model_is_rejected(tmp_path):
    with pytest.raises(ModelError, match=r"has no \.safetensors or \.gguf"):
        resolve_model(tmp_path)


@pytest.mark.parametrize(
    "dtype, tensor_type", [(ml_dtypes.bfloat16, "BF16"), (np.float16, "F16"), (np.float32, "F32")]
)
def test_checkpoint_conversion_is_lossless(tmp_path, dtype, tensor_type):
    weights = make_llama_weights(dtype)
    with GGUFFile(resolve_model(write_checkpoint(tmp_path / "m", weights))) as file:
        assert file.tensors["output.weight"].type == tensor_type
        assert file.tensors["output.weight"].data.tobytes() == weights["lm_head.weight"].tobytes()


def test_checkpoint_is_reconverted_only_when_changed_or_truncated(tmp_path, cache, capsys):
    def resolve_and_detect_conversion():
        path = resolve_model(directory)
        assert list(cache.rglob("*.gguf")) == [path]
        return "Converting" in capsys.readouterr().err

    directory = write_checkpoint(tmp_path / "m")
    assert resolve_and_detect_conversion()
    assert not resolve_and_detect_conversion()
    write_checkpoint(directory, rope_theta=5e5)
    assert resolve_and_detect_conversion()
    os.truncate(resolve_model(directory), 1000)
    assert resolve_and_detect_conversion()
    with GGUFFile(resolve_model(directory)) as file:
        assert file.get_value("llama.rope.freq_base", float) == 5e5


def test_unwritable_cache_falls_back_to_a_temporary_directory(tmp_path, cache, caplog):
    cache.write_bytes(b"a file, not a directory")
    with GGUFFile(resolve_model(write_checkpoint(tmp_path / "m"))) as file:
        assert "output.weight" in file.tensors
    assert "cannot be cached" in caplog.text


def test_concurrent_processes_convert_once(tmp_path):
    directory = write_checkpoint(tmp_path / "m")
    results = [
        process.communicate() for process in [start_resolve_process(directory) for _ in range(3)]
    ]
    assert len({output.splitlines()[0] for output, _ in results}) == 1
    assert sum("Converting" in errors for _, errors in results) == 1


def test_safetensors_are_downloaded_once(hub, tmp_path, monkeypatch):
    directory = write_checkpoint(tmp_path / "m", shard_count=2)
    hub.files = {path.name: path.read_bytes() for path in directory.iterdir()}
    hub.files |= {"consolidated.safetensors": b"unused", "pytorch_model.bin": b"unused"}
    hub.files["generation_config.json"] = b'{"top_k": 20}'
    path, _ = resolve_in_subprocess("owner/repo")
    with GGUFFile(path) as file:
        assert file.get_value("general.name", str) == "repo"
        assert file.get_value("general.sampling.top_k", int) == 20
    assert not [name for _, name, _ in hub.requests if "consolidated" in name or ".bin" in name]
    hub.requests.clear()
    assert resolve_in_subprocess("owner/repo") == (path, "")

    monkeypatch.setenv("SYCLONE_CACHE", str(tmp_path / "another"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert resolve_in_subprocess("owner/repo")[0].read_bytes() == path.read_bytes()
    assert not hub.requests


def test_quant_tag_selects_a_model_with_all_its_shards(hub, tmp_path):
    tensors = {"a": np.ones(8, np.float32), "b": np.ones(8, np.float32)}
    write_gguf(tmp_path / "m-Q4_K.gguf", tensors=tensors, split_max_tensors=1)
    hub.files = {f"Q4_K/{path.name}": path.read_bytes() for path in tmp_path.glob("m-*")}
    hub.files |= {f"{name}.gguf": name.encode() for name in ("m-Q4_K_M", "m-BF16", "mmproj-F16")}
    path, _ = resolve_in_subprocess("owner/repo:q4_k")
    with GGUFFile(path) as file:
        assert list(file.tensors) == ["a", "b"]
    hub.requests.clear()
    assert resolve_in_subprocess("owner/repo:Q4_K") == (path, "")
    assert not hub.requests

    file.paths[1].unlink()
    assert resolve_in_subprocess("owner/repo:Q4_K")[0] == path
    assert file.paths[1].exists()
    assert resolve_in_subprocess("owner/repo")[0].read_bytes() == b"m-Q4_K_M"
    assert "m-BF16, m-Q4_K, m-Q4_K_M" in get_resolve_error("owner/repo:F16")


def test_interrupted_download_is_resumed_by_the_next_process(hub):
    hub.files, hub.truncate_at = {"m-Q8_0.gguf": np.random.default_rng(0).bytes(5000)}, 3000
    assert "downloading it failed" in get_resolve_error("owner/repo:Q8_0")
    assert resolve_in_subprocess("owner/repo:Q8_0")[0].read_bytes() == hub.files["m-Q8_0.gguf"]
    assert hub.requests[-1][2] == "bytes=3000-"


def test_corrupt_download_is_discarded(hub, cache):
    hub.files, hub.truncate_at = {"m-Q8_0.gguf": bytes(5000)}, 3000
    get_resolve_error("owner/repo:Q8_0")
    next(cache.rglob("*.part")).write_bytes(b"wrong")
    assert "corrupt" in get_resolve_error("owner/repo:Q8_0")
    assert not list(cache.rglob("*.part"))


def test_hub_file_name_cannot_escape_the_cache(hub):
    hub.files = {"../../m-Q8_0.gguf": b"x"}
    assert "file name" in get_resolve_error("owner/repo:Q8_0")


def read_metadata_in_subprocess(model):
    command = [sys.executable, "-c", METADATA_SCRIPT, model]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_gguf_metadata_fetches_only_headers(hub, tmp_path):
    tensors = {"a": np.ones(1 << 22, np.float32), "b": np.ones(8, np.float32)}
    write_gguf(tmp_path / "m-F32.gguf", {"long": "x" * 5_000_000}, tensors, split_max_tensors=1)
    hub.files = {f"F32/{path.name}": path.read_bytes() for path in tmp_path.glob("m-*")}
    assert read_metadata_in_subprocess("owner/repo:F32") == [sum(map(len, hub.files.values())), 2]
    ranges = [
        byte_range
        for method, name, byte_range in hub.requests
        if method == "GET" and "1-of" in name
    ]
    assert ranges == ["bytes=0-4194303", "bytes=4194304-12582911"]


def test_checkpoint_metadata_fetches_only_headers(hub, tmp_path):
    directory = write_checkpoint(tmp_path / "repo", shard_count=2)
    hub.files = {path.name: path.read_bytes() for path in directory.iterdir()}
    assert read_metadata_in_subprocess("owner/repo") == [
        resolve_model(directory).stat().st_size,
        21,
    ]
    assert not list(tmp_path.glob("hf/**/*.safetensors"))


def test_unknown_repository_error_names_it(hub):
    assert "owner/typo: no such file or directory, and no such model" in get_resolve_error(
        "owner/typo"
    )


@pytest.mark.parametrize("restores_mtime", [False, True] if os.name == "posix" else [False])
def test_conversion_damaged_at_the_same_size_is_rebuilt(tmp_path, restores_mtime):
    directory = write_checkpoint(tmp_path / "m")
    path = resolve_model(directory)
    expected, status = path.read_bytes(), path.stat()

    def damage_file():
        """Return whether the write was in a later clock tick than the conversion."""
        path.write_bytes(expected[:-999] + bytes([expected[-999] ^ 1]) + expected[-998:])
        if restores_mtime:
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        return not restores_mtime or path.stat().st_ctime_ns != status.st_ctime_ns

    wait_until(damage_file, 10)
    assert resolve_model(directory).read_bytes() == expected


def test_intact_conversion_is_hashed_only_once_after_its_status_changes(tmp_path, monkeypatch):
    directory = write_checkpoint(tmp_path / "m")
    path, compute_sha256 = resolve_model(directory), Mock(wraps=integrity.compute_sha256)
    monkeypatch.setattr(integrity, "compute_sha256", compute_sha256)
    assert (resolve_model(directory), compute_sha256.call_count) == (path, 0)
    path.touch()
    assert resolve_model(directory) == resolve_model(directory) == path
    assert compute_sha256.call_count == 1


def test_conversion_without_a_valid_checksum_is_rebuilt(tmp_path, cache):
    directory = write_checkpoint(tmp_path / "m")
    path = resolve_model(directory)
    expected = path.read_bytes()
    path.with_suffix(".checksum").write_bytes(b"[1")
    path.rename(path.with_name("earlier-123.gguf"))
    assert resolve_model(directory).read_bytes() == expected
    assert list(cache.rglob("*.gguf")) == [path]


def test_damaged_download_is_replaced_and_abandoned_files_are_deleted(hub, tmp_path):
    hub.files = {"m-Q8_0.gguf": bytes(5000)}
    path, _ = resolve_in_subprocess("owner/repo:Q8_0")
    path.write_bytes(b"x" * 5000)
    os.utime(path, (1, 1))
    old_commit, hub_cache = path.parents[1] / ("b" * 12), tmp_path / "hf" / "hub"
    blobs = hub_cache / "models--owner--repo" / "blobs"
    abandoned = [old_commit / "a.gguf.part", blobs / "aa.12345678.incomplete"]
    active = [old_commit / "b.gguf.part", blobs / "bb.12345678.incomplete"]
    resumable = path.with_name("m-F16.gguf.part")
    for partial_path in (*abandoned, *active, resumable):
        partial_path.parent.mkdir(parents=True, exist_ok=True)
        partial_path.touch()
    with (
        FileLock(old_commit / "b.gguf.lock"),
        FileLock(hub_cache / ".locks" / "models--owner--repo" / "bb.lock"),
    ):
        assert resolve_in_subprocess("owner/repo:Q8_0")[0].read_bytes() == bytes(5000)
    assert [p for p in (*abandoned, *active, resumable) if p.exists()] == [*active, resumable]
