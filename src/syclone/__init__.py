"""GGUF language models on any GPU, from one set of kernels written in Python."""

import importlib
from typing import TYPE_CHECKING, Any

from syclone.errors import (
    ContextLengthError,
    DeviceError,
    Error,
    InputError,
    KernelError,
    ModelError,
)

if TYPE_CHECKING:
    from syclone.api.generation import Generation, Reply, Token
    from syclone.api.model import Model, load
    from syclone.chat.output_parser import ToolCall
    from syclone.engine.sampling_params import Sampling
    from syclone.tokenizer.tokenizer import Tokenizer

__all__ = [
    "ContextLengthError",
    "DeviceError",
    "Error",
    "Generation",
    "InputError",
    "KernelError",
    "Model",
    "ModelError",
    "Reply",
    "Sampling",
    "Token",
    "Tokenizer",
    "ToolCall",
    "load",
]

# Imported on first access, so that the CLI starts quickly.
_LAZY_MODULES = {
    "Generation": "syclone.api.generation",
    "Model": "syclone.api.model",
    "Reply": "syclone.api.generation",
    "Sampling": "syclone.engine.sampling_params",
    "Token": "syclone.api.generation",
    "Tokenizer": "syclone.tokenizer.tokenizer",
    "ToolCall": "syclone.chat.output_parser",
    "load": "syclone.api.model",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module 'syclone' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY_MODULES[name]), name)
