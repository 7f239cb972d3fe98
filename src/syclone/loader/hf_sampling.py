"""Converts a checkpoint's `generation_config.json` to GGUF's `general.sampling.*` keys."""

import logging
from pathlib import Path

from gguf import GGUFValue, GGUFValueType

from syclone.formats.hf.config import HFConfig

_MAX_INT32 = (1 << 31) - 1
_FIELDS = {
    "temperature": ("temp", GGUFValueType.FLOAT32, 0, _MAX_INT32),
    "top_k": ("top_k", GGUFValueType.INT32, -1, _MAX_INT32),
    "top_p": ("top_p", GGUFValueType.FLOAT32, 1e-30, 1),
    "min_p": ("min_p", GGUFValueType.FLOAT32, 0, 1),
    "repetition_penalty": ("penalty_repeat", GGUFValueType.FLOAT32, 1e-30, _MAX_INT32),
}
"""By the name in `transformers`: llama.cpp's name and type, and the minimum and maximum value."""

_log = logging.getLogger(__name__)


def convert_sampling_defaults(directory: Path) -> dict[str, GGUFValue]:
    """Return a key for each sampling parameter that the checkpoint in `directory` sets.

    An invalid value is omitted with a warning, as the model is usable without it.
    """
    config = HFConfig.from_file(directory / "generation_config.json", optional=True)
    if config.values.get("do_sample") is False:
        config.values["temperature"] = 0
    keys = {}
    for field, (name, value_type, minimum, maximum) in _FIELDS.items():
        if (value := config.values.get(field)) is None:
            continue
        is_integer_field = value_type == GGUFValueType.INT32
        is_in_range = type(value) in (int, float) and minimum <= value <= maximum
        if not is_in_range or (is_integer_field and value != int(value)):
            _log.warning("%s, and is ignored", config.make_error(field))
            continue
        # Both 0 and -1 disable `top_k`.
        number = max(int(value), 0) if is_integer_field else float(value)
        keys[f"general.sampling.{name}"] = GGUFValue(number, value_type)
    return keys
