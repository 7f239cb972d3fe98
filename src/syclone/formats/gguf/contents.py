"""Describes a GGUF file that is yet to be written, without importing the `gguf` package."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from gguf import GGUFValue


@dataclass(frozen=True)
class PendingTensor:
    """A tensor that is not in memory yet. `read` returns its bytes, encoded as `type`."""

    name: str
    type: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[np.uint8]]


@dataclass(frozen=True)
class GGUFContents:
    """The metadata and tensors to write. `source_path` names their origin in error messages."""

    source_path: Path
    architecture: str
    metadata: "dict[str, GGUFValue]"
    tensors: list[PendingTensor]
