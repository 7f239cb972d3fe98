"""Split-KV (Flash-Decoding): partial results over parts of a context, and their reduction."""

from dataclasses import dataclass

from syclone.kernels.attention.config import AttentionConfig
from syclone.kernels.attention.output import AttentionOutput
from syclone.kernels.common import dot_vectors
from syclone.lang import (
    Buffer,
    barrier,
    exp2,
    f32,
    group_count,
    group_id,
    group_size,
    i32,
    inline,
    kernel,
    local,
    thread_id,
)


@dataclass(frozen=True)
class PartialResults:
    """Online-softmax states, one record for each query head and part of the context.

    A record holds the unnormalized accumulators of a padded head, then `row_max` (an exponent of 2)
    and `row_sum`, then two floats of padding.
    """

    data: Buffer[f32]
    config: AttentionConfig

    @classmethod
    def allocate_local(cls, config: AttentionConfig, record_count: int) -> "PartialResults":
        return cls(local(f32, record_count * cls.get_record_size(config)), config)

    @staticmethod
    def get_record_size(config: AttentionConfig) -> int:
        """In floats."""
        return 2 * config.head_words + 4

    def get_accumulator_offset(self, record: i32) -> i32:
        return record * self.get_record_size(self.config)

    def get_stats_offset(self, record: i32) -> i32:
        """The offset of a record's `row_max`, which `row_sum` follows."""
        return self.get_accumulator_offset(record) + 2 * self.config.head_words

    @inline
    def store_element(
        self, record: i32, index: i32, accumulator: f32, row_max: f32, row_sum: f32
    ) -> None:
        """Store element `index` of a record. Element 0 also stores `row_max` and `row_sum`."""
        self.data[self.get_accumulator_offset(record) + index] = accumulator
        if index == 0:
            self.data.store(self.get_stats_offset(record), [row_max, row_sum])

    @inline
    def merge_records(self, first: i32, count: int, index: i32) -> tuple[f32, f32, f32]:
        """Merge element `index` of `count` records. Returns `(accumulator, row_max, row_sum)`."""
        stats = [self.data.load(self.get_stats_offset(first + i), 2) for i in range(count)]
        accumulators = [
            self.data[self.get_accumulator_offset(first + i) + index] for i in range(count)
        ]
        row_max = max([record_max for record_max, _ in stats])
        rescales = [exp2(record_max - row_max) for record_max, _ in stats]
        return (
            dot_vectors(rescales, accumulators),
            row_max,
            dot_vectors(rescales, [record_sum for _, record_sum in stats]),
        )


@inline
def merge_and_store(
    out: AttentionOutput | PartialResults,
    partials: PartialResults,
    records_per_head: int,
    heads_per_group: int,
) -> None:
    """Merge a work-group's `partials`, which are [heads_per_group, records_per_head] records.

    `out` receives the normalized output, or partial results as [row, head, KV split] records. The
    grid is (KV splits, head groups, rows).
    """
    config, split, row = partials.config, group_id(0), group_id(2)
    for item in range(thread_id(), heads_per_group * config.head_dim, group_size()):
        head, index = (
            group_id(1) * heads_per_group + item // config.head_dim,
            item % config.head_dim,
        )
        accumulator, row_max, row_sum = partials.merge_records(
            item // config.head_dim * records_per_head, records_per_head, index
        )
        if isinstance(out, AttentionOutput):
            out.rows.store_values(
                row,
                head * config.head_dim + index,
                [accumulator * out.compute_normalizer(head, row_max, row_sum)],
            )
        else:
            record = (row * config.query_head_count + head) * group_count(0) + split
            out.store_element(record, index, accumulator, row_max, row_sum)


@kernel
def merge_split_kv(
    out: AttentionOutput, partials: PartialResults, split_count: int, team_count: int
) -> None:
    """Reduce the KV splits of each head in two levels. The grid is (1, query heads, rows).

    The work-group is divided into `team_count` teams of threads. Each team merges an equal range of
    the splits into local memory; then the teams' results are merged.
    """
    config, team_size = partials.config, group_size() // team_count
    splits_per_team = split_count // team_count
    team_partials = PartialResults.allocate_local(config, team_count)
    team = thread_id() // team_size
    first = (
        group_id(2) * config.query_head_count + group_id(1)
    ) * split_count + team * splits_per_team
    for index in range(thread_id() % team_size, config.head_dim, team_size):
        team_partials.store_element(
            team, index, *partials.merge_records(first, splits_per_team, index)
        )
    barrier()
    merge_and_store(out, team_partials, team_count, 1)
