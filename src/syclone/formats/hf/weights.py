"""The tensors in a checkpoint's safetensors files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from syclone.errors import ModelError
from syclone.formats.hf.config import HFConfig
from syclone.formats.hf.files import INDEX_FILE, select_weight_files


@dataclass(frozen=True)
class StoredTensor:
    """A tensor on disk. `type` is the safetensors dtype name, which for floats is also GGUF's."""

    path: Path
    name: str
    type: str
    shape: tuple[int, ...]

    def read_array(self) -> NDArray[Any]:
        """Load the values. The file is reopened so that its mapped pages do not accumulate."""
        with _open_safetensors(self.path) as file:
            values: NDArray[Any] = file.get_tensor(self.name)
        return values


def list_tensors(directory: Path) -> dict[str, StoredTensor]:
    """Return every tensor of the checkpoint in `directory`, by name."""
    tensors: dict[str, StoredTensor] = {}
    for path in _list_shards(directory):
        with _open_safetensors(path) as file:
            for name in file.keys():  # noqa: SIM118  (not a dict)
                if name in tensors:
                    raise ModelError(f"{path}: the tensor {name} is also in {tensors[name].path}")
                view = file.get_slice(name)
                tensors[name] = StoredTensor(path, name, view.get_dtype(), tuple(view.get_shape()))
    return tensors


def _list_shards(directory: Path) -> list[Path]:
    existing = select_weight_files([path.name for path in directory.iterdir()])
    if "model.safetensors" in existing:  # `transformers` also prefers it to an index
        return [directory / "model.safetensors"]
    index = HFConfig.from_file(directory / INDEX_FILE, optional=True).get_section("weight_map")
    names = sorted({index.get_value(tensor, str) for tensor in index.values} or set(existing))
    for name in names:
        if Path(name).name != name or not (directory / name).is_file():
            raise ModelError(f"{directory}: the shard {name}, listed in {INDEX_FILE}, is missing")
    return [directory / name for name in names]


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    # Imported here because loading a GGUF file imports this module, through the registry.
    import ml_dtypes  # noqa: F401  (registers the NumPy bfloat16 dtype that safetensors looks up)
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path}: the file is truncated or not safetensors: {error}") from error
