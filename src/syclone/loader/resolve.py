"""Resolves a path or a Hugging Face name to a local GGUF file.

The hub client and the GGUF writer are imported only on a cache miss.
"""

import os
import re
from pathlib import Path

from syclone.errors import ModelError
from syclone.formats.gguf.shards import select_first_shards
from syclone.formats.hf.files import select_weight_files
from syclone.loader.model_cache import ensure_converted, ensure_downloaded

_HUB_NAME = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(?::([\w.-]+))?", re.ASCII)
_FOREIGN_NAME = re.compile(r"[\w.-]{2,}:|\w+\.co/")
"""A URL, or a model name in another program's syntax."""


def resolve_model(model: str | os.PathLike[str]) -> Path:
    """Return the GGUF file for a path or hub name, downloading and converting it if needed."""
    source = locate_model(model)
    return ensure_converted(source) if source.is_dir() else source


def locate_model(model: str | os.PathLike[str]) -> Path:
    """Return a GGUF file or a checkpoint directory. Only a `str` can be a hub name."""
    if not os.fspath(model):
        raise ModelError("the model name is empty")
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return _find_model_in_directory(path)
    if os.path.exists(path):
        if path.suffix == ".safetensors":
            raise ModelError(f"{path}: pass the directory that contains this file and config.json")
        return path
    if name := parse_hub_name(model):
        return ensure_downloaded(*name)
    if isinstance(model, str) and _FOREIGN_NAME.match(model):
        raise ModelError(
            f"{model}: no such file or directory; a Hugging Face name is written owner/repo, "
            "or owner/repo:Q4_K_M"
        )
    raise ModelError(f"{path}: no such file or directory")


def parse_hub_name(model: str | os.PathLike[str]) -> tuple[str, str | None] | None:
    """Return `(repository, quant)`, or None if `model` is a path or looks like one."""
    match = _HUB_NAME.fullmatch(model) if isinstance(model, str) else None
    if not match or os.path.exists(model):
        return None
    owner, name, quant = match.groups()
    is_path = name.lower().endswith((".gguf", ".safetensors")) or os.path.isdir(owner)
    return (f"{owner}/{name}", quant) if quant or not is_path else None


def _find_model_in_directory(directory: Path) -> Path:
    try:
        names = sorted(os.listdir(directory))
    except OSError as error:
        raise ModelError(f"{directory}: {error.strerror}") from error
    if select_weight_files(names):
        return directory
    match select_first_shards(names):
        case [name]:
            return directory / name
        case []:
            raise ModelError(f"{directory}: the directory has no .safetensors or .gguf model")
        case models:
            raise ModelError(f"{directory}: pass one of its models: {', '.join(models)}")
