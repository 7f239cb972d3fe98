"""The kernels' view of one step's batch. It is all in device memory, so graphs can be replayed."""

from dataclasses import dataclass

from syclone.kernels.constants import PAGE_SIZE
from syclone.lang import Buffer, i32, inline


@dataclass(frozen=True)
class BatchBuffers:
    """Token ids, page table and row positions.

    Each sequence has a `sequence_offset`, a multiple of `PAGE_SIZE`. Its token at `position` has
    `token_index = sequence_offset + position`.
    """

    tokens: Buffer[i32]
    """Token ids, by `token_index`."""
    page_table: Buffer[i32]
    """KV cache pages, by `token_index // PAGE_SIZE`."""
    row_positions: Buffer[i32]
    """[token_count, 2]: each row's `sequence_offset` and position. Padding has position -1."""

    def locate_row(self, row: i32) -> list[i32]:
        """Return `[sequence_offset, position]` for a row of the batch."""
        return self.row_positions.load(2 * row, 2)

    def get_page(self, token_index: i32) -> i32:
        return self.page_table[token_index // PAGE_SIZE]

    @inline
    def get_token(self, row: i32) -> i32:
        """Return the token id of `row`, or 0 for a padding row."""
        sequence_offset, position = self.locate_row(row)
        return self.tokens[sequence_offset + position] if position >= 0 else 0
