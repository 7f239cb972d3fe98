"""The buffers that a model needs on one device: weights, caches and scratch memory.

Graphs look buffers up by parameter or by `ScratchKey`. The graphs of the largest batches are first
built over placeholder buffers, which have only a size. That determines the memory requirement, and
`allocate_and_upload` then allocates all of it at once.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from syclone.devices import Device
from syclone.formats.gguf.file import Tensor
from syclone.graph.dense_weights import DenseLayout, get_padded_shape, pad_groups
from syclone.graph.parameters import KVCacheSpec, Linear, RecurrentStateSpec, Vector
from syclone.graph.quantized_weights import WeightShard, plan_shards, upload_tensor
from syclone.graph.scratch import ScratchKey
from syclone.kernels.attention.kv_cache import PagedKVCache
from syclone.kernels.constants import VECTOR_WIDTH
from syclone.kernels.elementwise.fusion import RowBuffer
from syclone.kernels.float_buffer import FloatBuffer, Tensor2D
from syclone.kernels.matmul import dense
from syclone.kernels.quant.repack import WeightLayout, WeightUploader
from syclone.lang import Buffer, f32, i32, u32
from syclone.utils.math import round_up

_MAX_BUFFER_BYTES = 1 << 32
"""Kernels index with i32, and some in units of 16 bits."""

type _Category = Literal["weights", "cache", "scratch"]
type _Initializer = Callable[[], NDArray[Any]]


@dataclass(frozen=True)
class KVCacheConfig:
    """The size of the KV cache and the recurrent state pool that all sequences share."""

    context_length: int
    """Maximum tokens per sequence. A sliding window that is at least this long is disabled."""
    page_count: int
    window_page_count: int = 0
    """Pages of the sliding-window layers. If 0, those layers use `page_count` too."""
    state_count: int = 0
    quantized: bool = False


_NO_CACHE = KVCacheConfig(0, 0)


@dataclass
class _Allocation:
    category: _Category
    buffer: Buffer[Any]
    initializer: _Initializer | None
    """Returns the buffer's contents. It is dropped after the upload, to free its host data."""


class DeviceMemoryPlan:
    """Sizes, allocates and owns a model's buffers on `device`.

    `dense_fp16` selects fp16 instead of fp32 for dense weights and activations (`Tensor2D`).
    """

    def __init__(
        self, device: Device, cache_config: KVCacheConfig = _NO_CACHE, *, dense_fp16: bool = False
    ) -> None:
        self.device, self.cache_config, self.dense_fp16 = device, cache_config, dense_fp16
        self.max_buffer_bytes = min(device.info.max_allocation, _MAX_BUFFER_BYTES)
        """The maximum size of one buffer, in bytes."""
        self._allocations: dict[Hashable, _Allocation] = {}
        self._shards: dict[Linear, list[WeightShard]] = {}
        self._is_allocated = False

    @cached_property
    def dense_layout(self) -> DenseLayout:
        return DenseLayout.for_device(self.device, self.dense_fp16)

    def get_scratch[T](
        self, key: ScratchKey, dtype: type[T], size: int, variant: ScratchKey | int = 0
    ) -> Buffer[T]:
        """Return a buffer of at least `size` elements, which all graphs share under `key`.

        Each `variant` of a key is a separate buffer.
        """
        return self._reserve_buffer((key, variant), "scratch", dtype, size)

    def get_scratch_rows(
        self, key: ScratchKey, row_count: int, width: int, split_count: int = 1, variant: int = 0
    ) -> RowBuffer:
        """Return fp32 scratch [row_count, width], each value in `split_count` partial sums."""
        stride = split_count * round_up(width, VECTOR_WIDTH)
        values = self.get_scratch(key, f32, row_count * stride, variant)
        return RowBuffer(values, width, stride, split_count=split_count)

    def get_scratch_tensor(
        self, key: ScratchKey, row_count: int, width: int, variant: int = 0
    ) -> Tensor2D:
        """Return scratch [row_count, width] in the dense precision."""
        words = self.get_scratch(key, u32, self._count_dense_words(row_count * width), variant)
        return Tensor2D(FloatBuffer(words, self.dense_fp16), row_count, width)

    def get_kv_cache(self, spec: KVCacheSpec) -> PagedKVCache:
        config, cache_config = spec.config, self.cache_config
        if config.sliding_window >= cache_config.context_length:
            config = replace(config, sliding_window=0)
        window_page_count = cache_config.window_page_count if config.sliding_window else 0
        page_count = window_page_count or cache_config.page_count
        word_count = page_count * PagedKVCache.get_page_words(config, cache_config.quantized)
        return PagedKVCache(
            self._reserve_buffer(spec, "cache", u32, word_count), config, cache_config.quantized
        )

    def get_recurrent_states(self, spec: RecurrentStateSpec) -> Buffer[f32]:
        size = self.cache_config.state_count * spec.config.state_size
        return self._reserve_buffer(spec, "cache", f32, size)

    def get_vector(self, vector: Vector) -> Buffer[f32]:
        """Return the fp32 `vector`, zero-padded to a multiple of `VECTOR_WIDTH`."""
        size = round_up(len(vector.values), VECTOR_WIDTH)
        return self._reserve_buffer(vector, "weights", f32, size, lambda: vector.values)

    def get_index_table(self, table: Vector) -> Buffer[i32]:
        """Return `table`, whose values are int32."""
        return self._reserve_buffer(table, "weights", i32, table.values.size, lambda: table.values)

    def get_dense_vector(self, vector: Vector) -> Tensor2D:
        """Return `vector`, [width] or [rows, width], zero-padded and in the dense precision."""
        rows, layout = np.atleast_2d(vector.values), self.dense_layout
        row_count, width = len(rows), round_up(rows.shape[1], VECTOR_WIDTH)
        values = self._reserve_dense_weights(
            vector, row_count * width, lambda: layout.convert_values(pad_groups(rows, 1))
        )
        return Tensor2D(values, row_count, width)

    def get_weight_shards(self, linear: Linear) -> list[WeightShard]:
        """Return the weights of `linear` in the layout of the quantized matmul kernels."""
        if linear not in self._shards:
            layout = WeightLayout.from_tuning(self.device.tuning)
            self._shards[linear] = list(plan_shards(linear, layout, self.max_buffer_bytes))
        return list(self._shards[linear])

    def get_dense_weights(self, linear: Linear, activation: str = "none") -> dense.DenseLinear:
        """Return the weights and bias of `linear` in the layout of the dense GEMM."""
        matrix_count, row_count, _ = get_padded_shape(linear)
        weights = self._reserve_dense_linear(linear, linear)
        bias = self.get_dense_vector(linear.bias).buffer if linear.bias else None
        return dense.DenseLinear(weights, row_count, bias, activation, matrix_count)

    def preload_linear(self, weights: NDArray[Any], bias: NDArray[Any] | None = None) -> Linear:
        """Upload `weights` for the dense GEMM now, and return a layer that has only their shape.

        This bounds host memory for weights that are computed at load time, not memory-mapped.
        """
        linear = Linear.from_array(weights, bias)
        tensors = tuple(replace(tensor, data=np.empty(0, np.uint8)) for tensor in linear.tensors)
        handle = replace(linear, tensors=tensors)
        self._reserve_dense_linear(handle, linear)
        self._allocate_buffer(self._allocations[handle, FloatBuffer])
        return handle

    def get_required_bytes(self) -> dict[str, int]:
        """Return the bytes that `allocate_and_upload` needs: weights, cache and scratch."""
        sizes = {"weights": 0, "cache": 0, "scratch": 0}
        for category, buffer in self._list_buffers():
            sizes[category] += buffer.nbytes
        return sizes

    def get_largest_buffer_bytes(self) -> int:
        """Return the size of the largest buffer, in bytes."""
        return max(buffer.nbytes for _, buffer in self._list_buffers())

    def allocate_and_upload(self, on_uploaded: Callable[[Tensor], None] = lambda _: None) -> None:
        """Allocate all buffers and upload the weights. No buffer can be added or grow afterwards.

        `on_uploaded` is called with each tensor that has been uploaded to weight shards.
        """
        for allocation in self._allocations.values():
            self._allocate_buffer(allocation)
        if self._shards:
            self._upload_shards(on_uploaded)
        self._is_allocated = True

    def _reserve_buffer[T](
        self,
        key: Hashable,
        category: _Category,
        dtype: type[T],
        size: int,
        initializer: _Initializer | None = None,
    ) -> Buffer[T]:
        allocation = self._allocations.get(key)
        if allocation is None or allocation.buffer.size < size:
            assert not self._is_allocated, f"the memory plan lacks {size} elements of {key}"
            allocation = _Allocation(category, Buffer(dtype, None, size), initializer)
            self._allocations[key] = allocation
        return allocation.buffer

    def _reserve_dense_weights(
        self, parameter: Linear | Vector, size: int, initializer: _Initializer
    ) -> FloatBuffer:
        key, word_count = (parameter, FloatBuffer), self._count_dense_words(size)
        words = self._reserve_buffer(key, "weights", u32, word_count, initializer)
        return FloatBuffer(words, self.dense_fp16)

    def _reserve_dense_linear(self, key: Linear, source: Linear) -> FloatBuffer:
        layout = self.dense_layout
        size = layout.count_weights(source)
        return self._reserve_dense_weights(key, size, lambda: layout.pack_weights(source))

    def _count_dense_words(self, size: int) -> int:
        return size // 2 if self.dense_fp16 else size

    def _list_buffers(self) -> list[tuple[_Category, Buffer[Any]]]:
        buffers = [(entry.category, entry.buffer) for entry in self._allocations.values()]
        for shards in self._shards.values():
            buffers += [("weights", matrix.data) for _, matrix in shards]
        return buffers

    def _allocate_buffer(self, allocation: _Allocation) -> None:
        placeholder = allocation.buffer
        if placeholder.memory is None:
            allocation.buffer = self.device.alloc(placeholder.dtype, placeholder.size)  # type: ignore[arg-type]
        if allocation.initializer:
            self.device.upload_async(allocation.buffer, allocation.initializer())
            allocation.initializer = None

    def _upload_shards(self, on_uploaded: Callable[[Tensor], None]) -> None:
        uploader = WeightUploader(self.device)
        uploader.compile_kernels(matrix for shards in self._shards.values() for _, matrix in shards)
        for linear, shards in self._shards.items():
            shards[:] = [
                (first_row, replace(matrix, data=self.device.alloc(u32, matrix.data.size)))
                for first_row, matrix in shards
            ]
            for index, tensor in enumerate(linear.tensors):
                upload_tensor(uploader, linear, index, shards)
                on_uploaded(tensor)
