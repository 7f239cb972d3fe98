"""Caches downloads and conversions, so that each happens once even among concurrent processes."""

import atexit
import hashlib
import logging
import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from syclone.errors import ModelError
from syclone.formats.gguf.shards import get_shard_names
from syclone.formats.hf.files import list_checkpoint_files
from syclone.loader.integrity import is_intact, record_checksum
from syclone.utils.paths import get_cache_directory

_CONVERTER_REVISION = 3
"""Increment this whenever the converter's output changes."""

_log = logging.getLogger(__name__)


def find_cached_model(repository: str, quant: str | None) -> Path | None:
    """Return the path of an earlier download of a hub model, if its files are unchanged."""
    with suppress(OSError, ValueError):
        entry = _get_index_path(repository, quant).read_text(encoding="utf-8")
        fingerprint, path = entry.split("\n", 1)
        if fingerprint == _compute_fingerprint(Path(path)):
            return Path(path)
    return None


def ensure_downloaded(repository: str, quant: str | None) -> Path:
    """Return a hub model's GGUF file or checkpoint directory. A cache hit needs no network."""
    if cached := find_cached_model(repository, quant):
        return cached

    from syclone.loader.hub import download_model, find_cached_checkpoint

    try:
        source = download_model(repository, quant).absolute()
    except ModelError as error:
        if quant is None and (directory := find_cached_checkpoint(repository)):
            _log.warning("Using the copy in %s. %s", directory, error)
            return directory  # not indexed, because it may be incomplete
        raise
    with suppress(OSError, ValueError):  # Without an index entry, the next run queries the hub.
        index_path = _get_index_path(repository, quant)
        index_path.parent.mkdir(parents=True, exist_ok=True)
        index_path.write_text(f"{_compute_fingerprint(source)}\n{source}", encoding="utf-8")
    return source


def ensure_converted(checkpoint: Path) -> Path:
    """Return a lossless GGUF conversion of the directory `checkpoint`."""
    try:
        fingerprint = _hash_values(_CONVERTER_REVISION, _compute_fingerprint(checkpoint))
        output_directory = (
            get_cache_directory() / "converted" / _hash_values(str(checkpoint.resolve()))
        )
        name = f"{fingerprint}.gguf"
        if is_intact(output_directory / name):
            return output_directory / name
        return _convert_checkpoint(checkpoint, _ensure_writable(output_directory) / name)
    except OSError as error:
        raise ModelError(
            f"{checkpoint}: cannot be converted into {get_cache_directory()} "
            f"(SYCLONE_CACHE): {error}"
        ) from error


def _get_index_path(repository: str, quant: str | None) -> Path:
    key = _hash_values(os.environ.get("HF_ENDPOINT"), repository, quant and quant.upper())
    return get_cache_directory() / "names" / key


def _convert_checkpoint(checkpoint: Path, output_path: Path) -> Path:
    from filelock import FileLock

    from syclone.formats.gguf.writer import write_gguf
    from syclone.loader.hf_model import read_checkpoint
    from syclone.utils.temporary_directory import delete_abandoned_directories

    with FileLock(output_path.with_name("lock")):
        if is_intact(output_path):
            return output_path
        contents = read_checkpoint(checkpoint)
        for stale_file in output_path.parent.glob("*.*"):
            with suppress(OSError):  # Windows cannot delete a file that another process has open.
                if stale_file.is_file():
                    stale_file.unlink()
        for directory in get_cache_directory().glob("converted/*"):
            delete_abandoned_directories(directory)
        write_gguf(contents, output_path, None)
        record_checksum(output_path)
        return output_path


def _ensure_writable(directory: Path) -> Path:
    """Return `directory`, or if it is read-only, a temporary one that is deleted at exit."""
    from syclone.utils.temporary_directory import create_temporary_directory

    try:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "lock").touch()
    except OSError as error:
        _log.warning(
            "The converted model cannot be cached in %s: %s", get_cache_directory(), error.strerror
        )
        stack = ExitStack()
        atexit.register(stack.close)
        directory = stack.enter_context(create_temporary_directory(Path(tempfile.gettempdir())))
    return directory


def _compute_fingerprint(source: Path) -> str:
    """Hash the name, size and modification time of each file of the model at `source`."""
    if source.is_dir():
        paths = list_checkpoint_files(source)
    else:
        paths = [source.with_name(name) for name in get_shard_names(source.name)]
    return _hash_values([(path.name, (s := path.stat()).st_size, s.st_mtime_ns) for path in paths])


def _hash_values(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:20]
