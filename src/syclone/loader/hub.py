"""Selects a model's files on the Hugging Face hub, and fetches them or only their headers."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from syclone.errors import ModelError
from syclone.formats.gguf.header import Header, TruncatedHeaderError, read_header
from syclone.formats.gguf.shards import get_model_stem, get_shard_names, select_first_shards
from syclone.formats.hf.files import FILE_PATTERNS, select_weight_files
from syclone.formats.hf.weights import StoredTensor
from syclone.loader.download import delete_abandoned_downloads, download_file

_DEFAULT_QUANT = "Q4_K_M"
_FIRST_RANGE_BYTES, _MAX_HEADER_BYTES = 1 << 22, 1 << 28


def download_model(repository: str, quant: str | None) -> Path:
    """Download the files that `HubModel` selects. Return their directory, or the first shard."""
    with translate_hub_errors(repository):
        model = HubModel.fetch_listing(repository, quant)
        delete_abandoned_downloads(repository, model.commit)
        if model.is_checkpoint:
            names = model.config_files + model.weight_files
            return Path(hub.snapshot_download(repository, allow_patterns=names))
        paths = [download_file(repository, model.commit, name) for name in model.weight_files]
        return paths[0]


@contextmanager
def translate_hub_errors(repository: str) -> Iterator[None]:
    """Convert any failure of a hub request into a `ModelError` that names `repository`."""
    try:
        yield
    except ModelError:
        raise
    except GatedRepoError as error:
        raise ModelError(
            f"{repository} is gated: request access on its Hugging Face page, and set HF_TOKEN"
        ) from error
    except RepositoryNotFoundError as error:
        raise ModelError(
            f"{repository}: no such file or directory, and no such model on Hugging Face "
            "(a private one needs HF_TOKEN)"
        ) from error
    except Exception as error:  # the classes depend on the client's HTTP library
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ModelError(
            f"{repository}: no such file or directory, and downloading it failed: {reason}"
        ) from error


def find_cached_checkpoint(repository: str) -> Path | None:
    """Return the checkpoint that any program has left in Hugging Face's cache. Works offline."""
    config = hub.try_to_load_from_cache(repository, "config.json")
    if isinstance(config, str) and any(Path(config).parent.glob("*.safetensors")):
        return Path(config).parent
    return None


@dataclass(frozen=True)
class HubModel:
    """The files of one model at a commit. `weight_files` are safetensors or GGUF shards."""

    repository: str
    commit: str
    weight_files: list[str]
    config_files: list[str]

    @property
    def is_checkpoint(self) -> bool:
        return self.weight_files[0].endswith(".safetensors")

    @classmethod
    def fetch_listing(cls, repository: str, quant: str | None) -> Self:
        """Select the safetensors if there are any and `quant` is None, or else a GGUF model."""
        info = hub.model_info(repository, timeout=30)
        names = [sibling.rfilename for sibling in info.siblings or []]
        if quant is None and (weight_files := select_weight_files(names)):
            config_files = [name for name in names if name in FILE_PATTERNS]
            return cls(repository, str(info.sha), weight_files, config_files)
        shards = get_shard_names(_select_gguf_model(repository, names, quant))
        if missing := [name for name in shards if name not in names]:
            raise ModelError(f"{repository}: the shard {missing[0]} is missing")
        return cls(repository, str(info.sha), shards, [])

    def download_config_files(self) -> Path:
        """Download `config_files`, and return their directory.

        Naming the commit leaves the cache's `main` ref on any older, complete snapshot.
        """
        return Path(
            hub.snapshot_download(
                self.repository, revision=self.commit, allow_patterns=self.config_files
            )
        )

    def fetch_header(self, name: str) -> Header:
        """Fetch growing byte ranges of the GGUF file `name` until its header parses."""
        url = hub.hf_hub_url(self.repository, name, revision=self.commit)
        file_size, data = hub.get_hf_file_metadata(url).size or 0, b""
        while True:
            end = min(file_size, 2 * len(data) + _FIRST_RANGE_BYTES)
            headers = build_hf_headers() | {"Range": f"bytes={len(data)}-{end - 1}"}
            response = get_session().get(url, headers=headers, timeout=60)
            hf_raise_for_status(response)
            data += response.content
            try:
                return read_header(data, file_size)
            except TruncatedHeaderError:
                if len(data) != end or end == file_size or end > _MAX_HEADER_BYTES:
                    raise

    def fetch_tensor_list(self) -> dict[str, StoredTensor]:
        """Fetch the type and shape of each tensor in a checkpoint. The values cannot be read."""
        tensors = {}
        for file in self.weight_files:
            path = Path(self.repository, file)
            header = hub.parse_safetensors_file_metadata(
                self.repository, file, revision=self.commit
            )
            for name, info in header.tensors.items():
                tensors[name] = StoredTensor(path, name, info.dtype, tuple(info.shape))
        return tensors


def _select_gguf_model(repository: str, names: list[str], quant: str | None) -> str:
    """Return the first shard of the model whose name has `quant` at its end or between delimiters.

    The shortest matching name wins.
    """
    stems = {name: get_model_stem(PurePosixPath(name).name) for name in select_first_shards(names)}
    if not stems:
        raise ModelError(f"{repository} has no GGUF file{'' if quant else ' and no safetensors'}")
    if quant is None and len(stems) == 1:
        return next(iter(stems))
    tag = quant or _DEFAULT_QUANT
    pattern = re.compile(rf"(^|[-._]){re.escape(tag.removesuffix('.gguf'))}($|[-.])", re.IGNORECASE)
    if matches := [name for name, stem in stems.items() if pattern.search(stem)]:
        return min(matches, key=lambda name: (len(stems[name]), name))
    choices = ", ".join(sorted(stems.values()))
    raise ModelError(
        f"{repository} has no {tag} file; after the colon, give a suffix of one of: {choices}"
    )
