"""Resumable, checksummed file downloads from the Hugging Face hub.

`hf_hub_download` discards a partial file when its process ends, and does not verify the file's
SHA-256. This is the only module that uses `http_get`, which `huggingface_hub` does not export.
"""

import re
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from syclone.errors import ModelError
from syclone.loader.integrity import compute_sha256
from syclone.utils.paths import get_cache_directory
from syclone.utils.temporary_directory import LOCK_ERRORS

_COMMIT_LENGTH = 12
_SAFE_RELATIVE_PATH = re.compile(r"(\w[^/\\:]*/)*\w[^/\\:]*")


def download_file(repository: str, commit: str, name: str) -> Path:
    """Download the file `name` into the cache, resuming any earlier process's partial download."""
    relative_path = f"{_get_directory_name(repository)}/{commit[:_COMMIT_LENGTH]}/{name}"
    if not _SAFE_RELATIVE_PATH.fullmatch(relative_path):
        raise ModelError(f"{repository}: the file name {name!r} is not supported")
    path = get_cache_directory() / "downloads" / relative_path
    partial_path = path.with_name(path.name + ".part")
    url = hf_hub_url(repository, name, revision=commit)
    remote = get_hf_file_metadata(url)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(path.name + ".lock")):
        if (
            path.exists()
            and path.stat().st_size == remote.size
            and _matches_etag(path, remote.etag)
        ):
            return path
        with partial_path.open("ab") as file:
            if file.tell() > (remote.size or 0):
                file.truncate(file.seek(0))
            http_get(
                url,
                file,
                resume_size=file.tell(),
                headers=build_hf_headers(),
                expected_size=remote.size,
                displayed_filename=name,
            )
        if not _matches_etag(partial_path, remote.etag):
            partial_path.unlink()
            raise ModelError(f"{repository}: the download of {name} is corrupt; try again")
        return partial_path.replace(path)


def delete_abandoned_downloads(repository: str, commit: str) -> None:
    """Delete the partial files of `repository` that no process is writing or can resume."""
    name = _get_directory_name(repository)
    for directory in (get_cache_directory() / "downloads" / name).glob("*"):
        if directory.name != commit[:_COMMIT_LENGTH]:
            for path in directory.rglob("*.part"):
                _delete_if_unlocked(path, path.with_suffix(".lock"))
    # The hub client writes `<etag>.<random>.incomplete` while it holds `<etag>.lock`.
    hub_cache = Path(constants.HF_HUB_CACHE)
    for path in (hub_cache / f"models--{name}" / "blobs").glob("*.*.incomplete"):
        etag = path.name.partition(".")[0]
        _delete_if_unlocked(path, hub_cache / ".locks" / f"models--{name}" / f"{etag}.lock")


def _get_directory_name(repository: str) -> str:
    return repository.replace("/", "--")


def _delete_if_unlocked(path: Path, lock_path: Path) -> None:
    with suppress(*LOCK_ERRORS), FileLock(lock_path, timeout=0):
        path.unlink()


def _matches_etag(path: Path, etag: str | None) -> bool:
    """The ETag of a large file is its SHA-256. Any other ETag cannot be checked."""
    return not etag or len(etag) != 64 or compute_sha256(path) == etag
