"""The shard names of a split GGUF model, such as `model-00001-of-00003.gguf`."""

import re

_SHARD_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


def get_shard_names(name: str) -> list[str]:
    """Return all shard names of the model that `name` is part of, or `[name]` if it is no shard."""
    match = _SHARD_NAME.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def get_model_stem(name: str) -> str:
    """Return a GGUF file name without its shard number and extension."""
    match = _SHARD_NAME.fullmatch(name)
    return match[1] if match else name[: -len(".gguf")]


def select_first_shards(names: list[str]) -> list[str]:
    """Return the first or only file of each GGUF model in `names`, excluding mmproj files."""
    models = (name for name in names if name.lower().endswith(".gguf"))
    return [name for name in models if name == get_shard_names(name)[0] and "mmproj" not in name]
