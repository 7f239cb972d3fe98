"""The files in a checkpoint directory."""

from fnmatch import fnmatchcase
from pathlib import Path

from syclone.errors import InputError, ModelError
from syclone.utils.text_io import read_text

INDEX_FILE = "model.safetensors.index.json"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
FILE_PATTERNS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE_FILE,
    INDEX_FILE,
    "*.safetensors",
)
"""Every file that conversion may read."""


def list_checkpoint_files(directory: Path) -> list[Path]:
    """Return the files in `directory` that the result of conversion depends on."""
    paths = (path for pattern in FILE_PATTERNS for path in directory.glob(pattern))
    return sorted(path for path in paths if path.is_file())


def select_weight_files(names: list[str]) -> list[str]:
    """Return the weight files among `names`, skipping second copies not named `model*`."""
    candidates = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    return [name for name in candidates if fnmatchcase(name, "model*")] or candidates


def get_model_name(directory: Path) -> str:
    """Return the name of `directory`, or the repository's name for a snapshot in the hub cache."""
    directory = directory.resolve()
    is_snapshot = directory.parent.name == "snapshots"
    name = directory.parents[1].name.split("--")[-1] if is_snapshot else directory.name
    return name.encode("utf-8", "replace").decode()


def read_checkpoint_text(path: Path) -> str:
    """Read a checkpoint's text file, reporting any failure as `ModelError`."""
    try:
        return read_text(path)
    except InputError as error:
        raise ModelError(str(error) if path.exists() else f"{path}: no such file") from None
