"""Per-sequence cache allocation and prefix caching. This module never touches a device.

There are three pools, each addressed through a `PageTable`: full-attention KV pages,
sliding-window KV pages, which are freed as they leave the window, and recurrent states. A state
that a sequence has advanced past is a *checkpoint*. Creating one needs no copy, because a step can
read one state and write another.
"""

from array import array
from dataclasses import dataclass, field

from syclone.engine.kv_cache.page_pool import PagePool, hash_pages
from syclone.engine.scheduled_batch import PageTable, PageTableUpdate
from syclone.graph.memory_plan import KVCacheConfig
from syclone.kernels.constants import PAGE_SIZE
from syclone.utils.math import ceil_div

_GENERATION_PROMPT_TOKENS = 8
"""A chat prompt ends with the generation prompt, which a template may render differently once the
completion is part of the history. The prompt's checkpoint therefore precedes this many tokens."""


@dataclass(eq=False)
class SequenceAllocation:
    """The slot, KV pages and recurrent states of one sequence."""

    use_prefix_cache: bool
    """Whether it reads from and adds to the prefix cache."""
    slot: int | None = None
    computed_length: int = 0
    """Number of tokens that were found in the cache or have been scheduled."""
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)
    """Prefix-cache keys of the leading `pages`."""
    window_pages: dict[int, int] = field(default_factory=dict)
    """Sliding-window pages, keyed by page index in ascending order."""
    state: int | None = None
    source_checkpoint: int | None = None
    """The checkpoint that the next step reads instead of `state`, if any."""
    checkpoint_positions: tuple[int, ...] = ()
    """Positions at which to keep a persistent checkpoint."""
    rolling_checkpoint_key: bytes = b""
    """Key of the non-persistent checkpoint, which the next checkpoint replaces."""

    def limit_chunk_size(self, token_count: int) -> int:
        """Reduce `token_count` so that the next chunk does not cross a checkpoint position."""
        for position in self.checkpoint_positions:
            if position > self.computed_length:
                token_count = min(token_count, position - self.computed_length)
        return token_count


class KVCacheManager:
    """Allocates sequence slots and cache pages, and logs the resulting page table updates.

    Devices execute batches in order, so anything that is freed can be used by the next batch.
    """

    def __init__(self, config: KVCacheConfig, slot_count: int, window_size: int) -> None:
        """`window_size` is the model's longest sliding window in tokens, or 0."""
        self.page_pool = PagePool(config.page_count)
        self.window_pool = PagePool(config.window_page_count)
        self.state_pool = PagePool(config.state_count)
        self._window_size = window_size if config.window_page_count else 0
        self._free_slots = list(range(slot_count))
        self._updates: list[PageTableUpdate] = []

    @property
    def has_free_slot(self) -> bool:
        """Whether another sequence can be admitted, given enough pages."""
        return bool(self._free_slots and (self.state_pool.free_count or not self.state_pool.size))

    def acquire_prefix(self, tokens: "array[int]", use_prefix_cache: bool) -> SequenceAllocation:
        """Return an allocation with the longest cached prefix of `tokens`, and no slot yet."""
        allocation, keys = SequenceAllocation(use_prefix_cache), []
        # The last token is always computed, because its logits are needed.
        for key in hash_pages(tokens[:-1]) if use_prefix_cache else ():
            if key not in self.page_pool:
                break
            keys.append(key)
        page_count = self._count_resumable_pages(keys)
        allocation.computed_length, allocation.page_keys = page_count * PAGE_SIZE, keys[:page_count]
        allocation.pages = [self.page_pool.acquire_cached_page(key) for key in allocation.page_keys]
        if self._window_size:
            allocation.window_pages = {
                index: self.window_pool.acquire_cached_page(keys[index])
                for index in range(self._get_first_window_page(page_count * PAGE_SIZE), page_count)
            }
        if self.state_pool.size and use_prefix_cache:
            if page_count:
                key = keys[page_count - 1]
                allocation.source_checkpoint = self.state_pool.acquire_cached_page(key)
            # Later prompts are likely to diverge from the cached prefix where this one does.
            divergence = len(keys) * PAGE_SIZE
            history_end = (len(tokens) - _GENERATION_PROMPT_TOKENS) // PAGE_SIZE * PAGE_SIZE
            allocation.checkpoint_positions = divergence, history_end
        return allocation

    def can_allocate(self, allocation: SequenceAllocation, length: int) -> bool:
        """Whether `allocate_pages` would succeed. The window pool is sized never to run out."""
        if allocation.slot is None and not self.has_free_slot:
            return False
        return ceil_div(length, PAGE_SIZE) - len(allocation.pages) <= self.page_pool.free_count

    def allocate_pages(self, allocation: SequenceAllocation, length: int) -> None:
        """Extend `allocation` to `length` tokens, and assign it a slot if it has none."""
        start = len(allocation.pages)
        allocation.pages += [
            self.page_pool.allocate_page() for _ in range(start, ceil_div(length, PAGE_SIZE))
        ]
        if allocation.slot is None:
            self._assign_slot(allocation)
            start = 0
        self._log_update(allocation, PageTable.FULL_ATTENTION, start, allocation.pages[start:])

    def prepare_chunk(
        self, allocation: SequenceAllocation, tokens: "array[int]", token_count: int
    ) -> None:
        """Allocate the window pages and the state for the next `token_count` tokens.

        Call `commit_pages` after every chunk of the batch has been prepared.
        """
        position = allocation.computed_length
        start, stop = ceil_div(position, PAGE_SIZE), ceil_div(position + token_count, PAGE_SIZE)
        if self._window_size and start < stop:
            pages = [self.window_pool.allocate_page() for _ in range(start, stop)]
            allocation.window_pages.update(enumerate(pages, start))
            self._log_update(allocation, PageTable.SLIDING_WINDOW, start, pages)
        if allocation.state is not None and start < stop:
            at_page_boundary = position == start * PAGE_SIZE > 0
            has_source = allocation.source_checkpoint is not None
            if allocation.use_prefix_cache and at_page_boundary and not has_source:
                self._create_checkpoint(allocation, tokens)
            self._log_update(allocation, PageTable.RECURRENT_STATE, stop - 1, [allocation.state])
        allocation.computed_length += token_count

    def commit_pages(self, allocation: SequenceAllocation, tokens: "array[int]") -> None:
        """Add full pages to the prefix cache, and free what the next chunk will not read."""
        keys, window_pages = allocation.page_keys, allocation.window_pages
        hashable_length = min(allocation.computed_length, len(tokens))
        if allocation.use_prefix_cache and hashable_length >= PAGE_SIZE * (len(keys) + 1):
            start, parent_key = len(keys), keys[-1] if keys else b""
            new_keys = hash_pages(tokens[:hashable_length], start, parent_key)
            for index, key in enumerate(new_keys, start):
                keys.append(key)
                self.page_pool.cache_page(allocation.pages[index], key)
                if index in window_pages:
                    self.window_pool.cache_page(window_pages[index], key)
        if window_pages:
            first_needed = self._get_first_window_page(allocation.computed_length)
            while window_pages and (index := next(iter(window_pages))) < first_needed:
                self.window_pool.release_pages([window_pages.pop(index)])
        if allocation.source_checkpoint is not None:
            self.state_pool.release_pages([allocation.source_checkpoint])
            allocation.source_checkpoint = None

    def free_allocation(self, allocation: SequenceAllocation) -> None:
        self.page_pool.release_pages(allocation.pages)
        self.window_pool.release_pages([*allocation.window_pages.values()])
        states = allocation.source_checkpoint, allocation.state
        self.state_pool.release_pages([state for state in states if state is not None])
        if allocation.slot is not None:
            self._free_slots.append(allocation.slot)

    def pop_updates(self) -> list[PageTableUpdate]:
        """Return the page table updates since the previous call, oldest first."""
        updates, self._updates = self._updates, []
        return updates

    def _assign_slot(self, allocation: SequenceAllocation) -> None:
        """Assign a slot and a state, and map the cached window pages and checkpoint into it."""
        allocation.slot = self._free_slots.pop()
        start, pages = min(allocation.window_pages, default=0), [*allocation.window_pages.values()]
        self._log_update(allocation, PageTable.SLIDING_WINDOW, start, pages)
        allocation.state = self.state_pool.allocate_page() if self.state_pool.size else None
        if (checkpoint := allocation.source_checkpoint) is not None:
            last_page = allocation.computed_length // PAGE_SIZE - 1
            self._log_update(allocation, PageTable.RECURRENT_STATE, last_page, [checkpoint])

    def _count_resumable_pages(self, keys: list[bytes]) -> int:
        """Length in pages of the longest prefix whose window and final state are still cached."""
        resumable_count = contiguous_start = 0
        for page_count, key in enumerate(keys, 1):
            if self._window_size and key not in self.window_pool:
                contiguous_start = page_count
            has_window = contiguous_start <= self._get_first_window_page(page_count * PAGE_SIZE)
            if has_window and (not self.state_pool.size or key in self.state_pool):
                resumable_count = page_count
        return resumable_count

    def _get_first_window_page(self, position: int) -> int:
        """Index of the first page in the sliding window of the token at `position`."""
        return max(0, position + 1 - self._window_size) // PAGE_SIZE

    def _create_checkpoint(self, allocation: SequenceAllocation, tokens: "array[int]") -> None:
        """Cache the current state and continue in a new one, if a state is free."""
        assert allocation.state is not None
        self.commit_pages(allocation, tokens)
        key = allocation.page_keys[-1]
        if key not in self.state_pool and self.state_pool.free_count:
            self.state_pool.uncache_page(allocation.rolling_checkpoint_key)
            self.state_pool.cache_page(allocation.state, key)
            allocation.source_checkpoint = allocation.state
            allocation.state = self.state_pool.allocate_page()
            is_persistent = allocation.computed_length in allocation.checkpoint_positions
            allocation.rolling_checkpoint_key = b"" if is_persistent else key

    def _log_update(
        self, allocation: SequenceAllocation, table: PageTable, start: int, entries: list[int]
    ) -> None:
        assert allocation.slot is not None
        if entries:
            self._updates.append(PageTableUpdate(table, allocation.slot, start, entries))
