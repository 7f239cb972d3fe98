"""The MMA GEMM's B operand: how activations are laid out in memory, and multiplied.

A pipeline *stage* in local memory holds one K tile of `token_count` tokens, in vectors of four
words (eight fp16 values). An A fragment is one *phase*: half of each of a lane's quant groups.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from syclone.devices import Device
from syclone.devices.tuning import MmaGemmShape
from syclone.kernels.common import pack_f16x2
from syclone.kernels.constants import QUANT_GROUP_SIZE, VECTOR_WIDTH
from syclone.kernels.matmul.tile import SubgroupTile
from syclone.kernels.quant.activations import FloatActivations
from syclone.lang import Buffer, f32, i32, inline, shuffle_xor, u32
from syclone.lang.intrinsics.wgmma import (
    Accumulators,
    count_b_tile_words,
    fence_async_proxy,
    get_accumulator_column,
    get_swizzled_offset,
    start_wgmma,
    wait_wgmma,
)

_WGMMA_LANES_PER_ROW = 4
_WGMMA_K_TILE_WORDS = _WGMMA_LANES_PER_ROW * QUANT_GROUP_SIZE // 2


@dataclass(frozen=True)
class BTile(ABC):
    """One K tile of `token_count` tokens, for one family of MMA instructions."""

    token_count: int

    @property
    @abstractmethod
    def stage_words(self) -> int: ...

    @property
    @abstractmethod
    def has_contiguous_stages(self) -> bool:
        """Whether each stage is contiguous in global memory, so one bulk copy can load it."""

    @abstractmethod
    def create_activations(self, data: Buffer[u32], width: int) -> FloatActivations:
        """View `data` as fp16 rows of `width` values, in the global layout that this tile needs."""

    @abstractmethod
    def get_global_index(self, width: int, row: i32, k_tile: i32, vector: i32) -> i32:
        """Return the word index of `vector` of `k_tile` of `row`, in activations of `width`."""

    @abstractmethod
    def get_stage_index(self, token: i32, vector: i32) -> i32:
        """Return the word index of `vector` of `token` in a stage."""

    @abstractmethod
    def get_accumulator_token(self, index: int) -> i32:
        """Return the token that this lane's accumulator `index` belongs to."""

    @abstractmethod
    def fence_stage(self) -> None:
        """Make this thread's writes to a stage visible to the MMA unit. A barrier must follow."""

    @abstractmethod
    def issue_mma(
        self,
        accumulators: Accumulators,
        a_fragment: list[list[u32]],
        stage: Buffer[u32],
        phase: int,
    ) -> Accumulators:
        """Start `accumulators + a_fragment @ B.T`, where B is `phase` (0 or 1) of `stage`."""

    @abstractmethod
    def wait_mma(self, accumulators: Accumulators) -> Accumulators:
        """Make the result of `issue_mma` readable."""


@dataclass(frozen=True)
class _SubgroupBTile(BTile):
    """For synchronous MMA instructions, which each sub-group issues independently."""

    tile: SubgroupTile

    @property
    def stage_words(self) -> int:
        return self.tile.get_allocated_rows(self.token_count) * self._token_stride

    @property
    def has_contiguous_stages(self) -> bool:
        return False

    def create_activations(self, data: Buffer[u32], width: int) -> FloatActivations:
        return FloatActivations(data, width, self.tile.lanes_per_row, True)

    def get_global_index(self, width: int, row: i32, k_tile: i32, vector: i32) -> i32:
        return (
            row * (width // 2)
            + 4 * vector
            + k_tile * (QUANT_GROUP_SIZE // 2 * self.tile.lanes_per_row)
        )

    def get_stage_index(self, token: i32, vector: i32) -> i32:
        return token * self._token_stride + 4 * vector

    def get_accumulator_token(self, index: int) -> i32:
        return self.tile.get_column(index, self.token_count // self.tile.lanes_per_row)

    def fence_stage(self) -> None:
        pass

    def issue_mma(
        self,
        accumulators: Accumulators,
        a_fragment: list[list[u32]],
        stage: Buffer[u32],
        phase: int,
    ) -> Accumulators:
        b_phase = stage.shifted(phase * len(a_fragment[0]) * self.tile.lanes_per_row)
        return self.tile.multiply_accumulate(accumulators, a_fragment, b_phase, self._token_stride)

    def wait_mma(self, accumulators: Accumulators) -> Accumulators:
        return accumulators

    @property
    def _token_stride(self) -> int:
        return self.tile.get_b_stride(QUANT_GROUP_SIZE // 2 * self.tile.lanes_per_row)


@dataclass(frozen=True)
class _WgmmaBTile(BTile):
    """For Hopper's asynchronous `wgmma`, which four sub-groups issue together.

    The activations in global memory are [token block][k_tile] stages, already swizzled.
    """

    @property
    def stage_words(self) -> int:
        return count_b_tile_words(self.token_count, _WGMMA_K_TILE_WORDS)

    @property
    def has_contiguous_stages(self) -> bool:
        return True

    def create_activations(self, data: Buffer[u32], width: int) -> FloatActivations:
        return _SwizzledActivations(data, width, _WGMMA_LANES_PER_ROW, True, self)

    def get_global_index(self, width: int, row: i32, k_tile: i32, vector: i32) -> i32:
        block_offset = row // self.token_count * (self.token_count * width // 2)
        stage_index = self.get_stage_index(row % self.token_count, vector)
        return block_offset + stage_index + k_tile * self.stage_words

    def get_stage_index(self, token: i32, vector: i32) -> i32:
        return get_swizzled_offset(self.token_count, token, vector)

    def get_accumulator_token(self, index: int) -> i32:
        return get_accumulator_column(index)

    def fence_stage(self) -> None:
        fence_async_proxy()

    def issue_mma(
        self,
        accumulators: Accumulators,
        a_fragment: list[list[u32]],
        stage: Buffer[u32],
        phase: int,
    ) -> Accumulators:
        b_phase = stage.shifted(self.get_stage_index(0, phase * len(a_fragment[0])))
        return start_wgmma(accumulators, a_fragment, b_phase)

    def wait_mma(self, accumulators: Accumulators) -> Accumulators:
        return wait_wgmma(accumulators)


@dataclass(frozen=True)
class _SwizzledActivations(FloatActivations):
    """The layout for `wgmma`: vector v of a token holds word v of a K tile's four quant groups."""

    b_tile: _WgmmaBTile

    @inline
    def store_vector(self, row: i32, column: i32, values: list[f32]) -> None:
        """Every lane must call this, and consecutive lanes must hold consecutive vectors."""
        words, quant_group = pack_f16x2(values), column // QUANT_GROUP_SIZE % _WGMMA_LANES_PER_ROW
        # A 4 x 4 transpose among the four lanes that hold the same vector of each quant group.
        for bit in (1, 2):
            is_upper = quant_group & bit != 0
            for low in [i for i in range(4) if not i & bit]:
                a, b = words[low], words[low + bit]
                received = shuffle_xor(a if is_upper else b, bit * QUANT_GROUP_SIZE // VECTOR_WIDTH)
                words[low], words[low + bit] = (received, b) if is_upper else (a, received)
        if column < self.width:
            k_tile = column // (QUANT_GROUP_SIZE * _WGMMA_LANES_PER_ROW)
            vector = column % QUANT_GROUP_SIZE // 2 + quant_group
            self.data.store(self.b_tile.get_global_index(self.width, row, k_tile, vector), words)


def create_b_tile(device: Device, shape: MmaGemmShape) -> BTile:
    if shape.use_wgmma and "wgmma" in device.target.native:
        return _WgmmaBTile(shape.tokens)
    return _SubgroupBTile(shape.tokens, SubgroupTile.from_tuning(device.tuning))
