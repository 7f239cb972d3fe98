"""The pipelines that copy the MMA GEMM's activations into a ring of stages in local memory.

A *step* is a K tile, counted from the work-group's first. The main loop calls `fill_stages` once.
Then, for each step, it calls `acquire_stage` before the MMAs, `prefetch_stage` while the last ones
are in flight, and `release_stage` after them.
"""

from dataclasses import dataclass

from syclone.kernels.matmul.mma_gemm.b_tile import BTile
from syclone.kernels.quant.activations import Activations
from syclone.lang import (
    Buffer,
    barrier,
    i32,
    inline,
    local,
    subgroup_count,
    subgroup_id,
    thread_id,
    u32,
)
from syclone.lang.intrinsics.async_copy import (
    arrive_mbarrier,
    commit_copies,
    copy_async,
    copy_bulk_async,
    init_mbarrier,
    wait_copies,
    wait_mbarrier,
)
from syclone.lang.intrinsics.wgmma import fence_async_proxy


@dataclass(frozen=True)
class StageRing:
    """`stage_count` stages in local memory, and the `activations` that pass through them."""

    data: Buffer[u32]
    stage_count: int
    b_tile: BTile
    activations: Activations
    input_layout: BTile
    """The B tile that laid out `activations`. It may have more tokens than `b_tile`."""
    first_k_tile: i32
    step_count: i32

    def get_stage(self, step: i32) -> Buffer[u32]:
        return self.data.shifted(step % self.stage_count * self.b_tile.stage_words)

    def locate_source(self, row: i32, step: i32, vector: i32) -> tuple[Buffer[u32], i32]:
        """Return the global buffer and the word index of `vector` of `row` for `step`."""
        width, k_tile = self.activations.width, self.first_k_tile + step
        index = self.input_layout.get_global_index(width, row, k_tile, vector)
        return self.activations.data.view(u32), index


@dataclass(frozen=True)
class GatherPipeline:
    """Each thread copies one vector of some tokens (`cp.async`), with one barrier per step."""

    ring: StageRing
    vector: i32
    tokens: list[i32]
    input_rows: list[i32]
    """The row of the activations for each of `tokens`."""
    all_in_bounds: bool
    """Whether every thread's `tokens` are inside the stage."""

    def fill_stages(self) -> None:
        for step in range(self.ring.stage_count - 1):
            self._issue_copies(i32(step))
        self._wait_for_copies(self.ring.stage_count - 2)

    def acquire_stage(self, step: i32) -> None:
        pass

    def prefetch_stage(self, step: i32) -> None:
        # After this wait, stage `step + 1` is complete and no thread still reads stage `step - 1`.
        self._wait_for_copies(self.ring.stage_count - 3)
        self._issue_copies(step + (self.ring.stage_count - 1))

    def release_stage(self, step: i32) -> None:
        pass

    @inline
    def _issue_copies(self, step: i32) -> None:
        ring, b_tile = self.ring, self.ring.b_tile
        if step < ring.step_count:
            for token, row in zip(self.tokens, self.input_rows, strict=True):
                if self.all_in_bounds or token < b_tile.token_count:
                    stage_index = b_tile.get_stage_index(token, self.vector)
                    copy_async(
                        ring.get_stage(step),
                        stage_index,
                        *ring.locate_source(row, step, self.vector),
                    )
        commit_copies()

    def _wait_for_copies(self, max_pending: int) -> None:
        wait_copies(max_pending)
        self.ring.b_tile.fence_stage()
        barrier()


@dataclass(frozen=True)
class BulkCopyPipeline:
    """Sub-group 0 issues one bulk copy per stage, and mbarriers replace work-group barriers.

    Sub-groups can therefore drift apart, which keeps the MMA units busy.
    """

    ring: StageRing
    first_row: i32
    """The row of the activations for the stage's first token."""
    mbarriers: Buffer[u32]
    """Two words per mbarrier: a *full* one for each stage, then an *empty* one for each stage."""

    @staticmethod
    @inline
    def create_mbarriers(stage_count: int) -> Buffer[u32]:
        mbarriers = local(u32, 4 * stage_count)
        if thread_id() == 0:
            for stage in range(stage_count):
                init_mbarrier(mbarriers, 2 * stage, 1)
                init_mbarrier(mbarriers, 2 * (stage_count + stage), subgroup_count())
            fence_async_proxy()
        barrier()
        return mbarriers

    @inline
    def fill_stages(self) -> None:
        for step in range(self._prefetch_distance):
            if subgroup_id() == 0 and step < self.ring.step_count:
                self._issue_copy(i32(step))

    def acquire_stage(self, step: i32) -> None:
        stage_count = self.ring.stage_count
        wait_mbarrier(self.mbarriers, step % stage_count * 2, step // stage_count)

    def prefetch_stage(self, step: i32) -> None:
        pass

    @inline
    def release_stage(self, step: i32) -> None:
        stage_count, prefetch_step = self.ring.stage_count, step + self._prefetch_distance
        arrive_mbarrier(self.mbarriers, 2 * (stage_count + step % stage_count))
        if subgroup_id() == 0 and prefetch_step < self.ring.step_count:
            if prefetch_step >= stage_count:
                wait_mbarrier(
                    self.mbarriers,
                    2 * (stage_count + prefetch_step % stage_count),
                    prefetch_step // stage_count - 1,
                )
            self._issue_copy(prefetch_step)

    @property
    def _prefetch_distance(self) -> int:
        """In steps. The remaining stage is for sub-groups that lag behind."""
        return self.ring.stage_count - 1

    def _issue_copy(self, step: i32) -> None:
        ring = self.ring
        full_mbarrier = self.mbarriers.shifted(step % ring.stage_count * 2)
        stage = ring.get_stage(step)
        source, index = ring.locate_source(self.first_row, step, 0)
        copy_bulk_async(stage, source, index, ring.b_tile.stage_words, full_mbarrier)
