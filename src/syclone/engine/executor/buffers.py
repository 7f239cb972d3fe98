"""The device buffers that a model runner reads and writes directly."""

from enum import auto

from syclone.engine.config import SchedulerConfig
from syclone.engine.executor.batch_builder import get_metadata_layout
from syclone.engine.executor.buckets import BatchBucket
from syclone.engine.scheduled_batch import PageTable
from syclone.graph.memory_plan import DeviceMemoryPlan
from syclone.graph.scratch import Scratch, ScratchKey
from syclone.kernels.constants import MAX_TOP_LOGPROBS, PAGE_SIZE, VECTOR_WIDTH
from syclone.kernels.sampling.logits_processors import SAMPLE_DTYPE, get_logits_processor_words
from syclone.kernels.sampling.sampler import SamplerWorkspace
from syclone.lang import Buffer, f32, i32
from syclone.models.decoder import DecoderModel
from syclone.utils.math import round_up

SAMPLE_WORDS = SAMPLE_DTYPE.itemsize // 4


class RunnerScratch(ScratchKey):
    """Scratch keys of the runner's buffers."""

    TOKENS = auto()
    PAGE_TABLE = auto()
    """One variant per `PageTable`."""
    BATCH_METADATA = auto()
    LOGITS = auto()
    LOGITS_PROCESSORS = auto()
    SAMPLER_WORKSPACE = auto()
    SAMPLES = auto()
    TOP_LOGPROBS = auto()


class RunnerBuffers:
    """Keys, sizes and layouts of the runner's scratch buffers.

    Buffers are looked up on every call: during memory planning a lookup reserves space and returns
    a placeholder, and afterwards it returns the allocation.
    """

    def __init__(
        self,
        memory_plan: DeviceMemoryPlan,
        decoder: DecoderModel,
        config: SchedulerConfig,
        max_outputs: int,
    ) -> None:
        """`max_outputs` is the padded maximum number of samples in one batch."""
        self.memory_plan = memory_plan
        self.sequence_stride = round_up(config.context_length + 1, PAGE_SIZE)
        """Tokens per sequence slot, including one sample after a full context."""
        self.residual_stride = round_up(
            decoder.hidden_size + decoder.per_layer_input_size, VECTOR_WIDTH
        )
        self.logits_stride = round_up(decoder.vocab_size, VECTOR_WIDTH)
        self._vocab_size, self._slot_count = decoder.vocab_size, config.max_sequences
        self._max_outputs = max_outputs

    def get_tokens(self, slot: int = 0, position: int = 0) -> Buffer[i32]:
        """The token buffer, starting at `position` of `slot`."""
        tokens = self.memory_plan.get_scratch(
            RunnerScratch.TOKENS, i32, self._slot_count * self.sequence_stride
        )
        return tokens.slice(slot * self.sequence_stride + position)

    def get_page_table(self, table: PageTable, slot: int = 0, index: int = 0) -> Buffer[i32]:
        """The page tables of all slots, starting at entry `index` of `slot`."""
        stride = self.sequence_stride // PAGE_SIZE
        entries = self.memory_plan.get_scratch(
            RunnerScratch.PAGE_TABLE, i32, self._slot_count * stride, table
        )
        return entries.slice(slot * stride + index)

    def get_logits_processors(self, slot: int = 0) -> Buffer[i32]:
        """The bias tables and grammar bitmasks of all slots, starting at `slot`."""
        stride = get_logits_processor_words(self._vocab_size)
        processors = self.memory_plan.get_scratch(
            RunnerScratch.LOGITS_PROCESSORS, i32, self._slot_count * stride
        )
        return processors.slice(slot * stride)

    def get_metadata(self, bucket: BatchBucket) -> Buffer[i32]:
        word_count = get_metadata_layout(bucket).word_count
        return self.memory_plan.get_scratch(RunnerScratch.BATCH_METADATA, i32, word_count)

    def get_metadata_section(self, bucket: BatchBucket, section: slice) -> Buffer[i32]:
        """`section` is a field of the bucket's `MetadataLayout`."""
        return self.get_metadata(bucket).slice(section.start, section.stop - section.start)

    def get_residual(self, rows: range) -> Buffer[f32]:
        stride = self.residual_stride
        residual = self.memory_plan.get_scratch(Scratch.RESIDUAL, f32, rows.stop * stride)
        return residual.slice(rows.start * stride, len(rows) * stride)

    def get_logits(self, row_count: int) -> Buffer[f32]:
        size = row_count * self.logits_stride
        return self.memory_plan.get_scratch(RunnerScratch.LOGITS, f32, size).slice(0, size)

    def get_sampler_workspace(self, row_count: int) -> Buffer[f32]:
        size = row_count * SamplerWorkspace.get_row_size(self.memory_plan.device, self._vocab_size)
        return self.memory_plan.get_scratch(RunnerScratch.SAMPLER_WORKSPACE, f32, size)

    def get_samples(self) -> Buffer[i32]:
        """One (token, logprob) pair per output row."""
        return self.memory_plan.get_scratch(
            RunnerScratch.SAMPLES, i32, self._max_outputs * SAMPLE_WORDS
        )

    def get_top_logprobs(self) -> Buffer[i32]:
        """`MAX_TOP_LOGPROBS` (token, logprob) pairs per output row."""
        size = self._max_outputs * MAX_TOP_LOGPROBS * SAMPLE_WORDS
        return self.memory_plan.get_scratch(RunnerScratch.TOP_LOGPROBS, i32, size)
