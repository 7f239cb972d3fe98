"""An embedding request, and the pooling of its hidden states."""

from array import array

import numpy as np
from numpy.typing import NDArray

from syclone.api.request_handle import RequestHandle
from syclone.engine.core import EngineCore
from syclone.engine.request import Request
from syclone.errors import DeviceError, Error, InputError

_POOLING_BY_TYPE = {None: "mean", 1: "mean", 2: "first", 3: "last"}
_UNSUPPORTED_POOLING_TYPES = {0: "none: one vector per token", 4: "rank: a relevance score"}


def get_pooling(pooling_type: int | None) -> str:
    """Return the pooling for GGUF's `pooling_type`, which is None if the file omits the key."""
    if pooling_type is None or pooling_type in _POOLING_BY_TYPE:
        return _POOLING_BY_TYPE[pooling_type]
    raise InputError(
        f"this model has the pooling_type {pooling_type} "
        f"({_UNSUPPORTED_POOLING_TYPES.get(pooling_type, 'unknown')}), "
        "but embeddings require 1 (mean), 2 (first token) or 3 (last token)"
    )


class Embedding(RequestHandle):
    """A pending embedding. The final hidden states are pooled chunk by chunk."""

    def __init__(self, tokens: "array[int]", engine: EngineCore, pooling: str) -> None:
        """`pooling` is "mean", "first" or "last"."""
        partial_sums = self._partial_sums = list[NDArray[np.float64]]()

        # A bound method would let the engine keep this handle alive, and so prevent cancellation.
        def pool_chunk(start: int, hidden_states: NDArray[np.float32]) -> None:
            if start == 0 or pooling == "last":
                partial_sums.clear()
            if start == 0 or pooling != "first":
                rows = {"first": slice(1), "last": slice(-1, None)}.get(pooling, slice(None))
                partial_sums.append(hidden_states[rows].sum(axis=0, dtype=np.float64))

        super().__init__(Request(tokens, len(tokens) + 1, on_hidden_states=pool_chunk), engine)

    def wait_for_result(self) -> NDArray[np.float32]:
        """Run the request to completion, and return the L2-normalized vector."""
        self._engine.run_until_ready(self._request)
        if self._request.error:
            raise self._request.error
        if self._request.finish_reason != "length":
            raise Error("the embedding request was closed before it finished")
        total = np.sum(self._partial_sums, axis=0)
        if not np.isfinite(total).all():
            raise DeviceError(
                "the hidden state is not finite: the weights are corrupt or the device is faulty"
            )
        return np.asarray(total / (np.linalg.norm(total) or 1), np.float32)
