"""The sampling parameters that a GGUF file recommends under `general.sampling`."""

import logging
from dataclasses import replace
from typing import Any

from syclone.engine.config import MAX_CONTEXT_LENGTH
from syclone.engine.sampling_params import Sampling
from syclone.errors import InputError
from syclone.formats.gguf.file import GGUFFile

_OPTIONS_BY_KEY = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "penalty_window",
}
_UNSUPPORTED_KEYS = ("mirostat", "xtc_probability")
"""A nonzero value enables a sampler that is not implemented."""
_MINUS_ONE_OPTIONS = {"top_k": 0, "penalty_window": MAX_CONTEXT_LENGTH}
"""The value of each option that llama.cpp's -1 (no limit) stands for."""
_log = logging.getLogger(__name__)


def read_default_sampling(file: GGUFFile) -> Sampling:
    """Return `Sampling()` with the file's values. An invalid one is skipped with a warning."""
    sampling = Sampling()
    for key, option in _OPTIONS_BY_KEY.items():
        value: Any = file.metadata.get(f"general.sampling.{key}")
        if value is None:
            continue
        if isinstance(value, int) and value == -1:
            value = _MINUS_ONE_OPTIONS.get(option, value)
        try:
            sampling = replace(sampling, **{option: value})
        except InputError as error:
            _log.warning("%s: general.sampling.%s is ignored: %s", file.path.name, key, error)
    for key in _UNSUPPORTED_KEYS:
        value = file.metadata.get(f"general.sampling.{key}")
        if isinstance(value, int | float) and value:
            _log.warning("%s: general.sampling.%s is not supported", file.path.name, key)
    return sampling
