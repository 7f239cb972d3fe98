"""Reference-counted cache pages, with a prefix cache and LRU eviction."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from syclone.kernels.constants import PAGE_SIZE


def hash_pages(tokens: "array[int]", start: int = 0, parent_key: bytes = b"") -> Iterator[bytes]:
    """Yield the prefix-cache key of each full page of `tokens`, from page index `start`.

    Keys are chained, so each identifies all tokens up to the end of its page. `parent_key` is the
    key of page `start - 1`.
    """
    for position in range(start * PAGE_SIZE, len(tokens) - PAGE_SIZE + 1, PAGE_SIZE):
        parent_key = hashlib.sha256(parent_key + tokens[position : position + PAGE_SIZE]).digest()
        yield parent_key


class PagePool:
    """Allocates page ids in `range(size)`. A free page stays cached until it is reallocated."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free_pages = OrderedDict.fromkeys(range(size))
        """Pages with no references, in allocation order."""
        self._ref_counts = [0] * size
        self._pages_by_key: dict[bytes, int] = {}
        self._keys_by_page: dict[int, bytes] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._pages_by_key

    @property
    def free_count(self) -> int:
        return len(self._free_pages)

    def allocate_page(self) -> int:
        """Return a free page, evicting it from the prefix cache if necessary."""
        page, _ = self._free_pages.popitem(last=False)
        if page in self._keys_by_page:
            del self._pages_by_key[self._keys_by_page.pop(page)]
        self._ref_counts[page] = 1
        return page

    def acquire_cached_page(self, key: bytes) -> int:
        """Add a reference to the page that is cached under `key`, and return it."""
        page = self._pages_by_key[key]
        self._free_pages.pop(page, None)
        self._ref_counts[page] += 1
        return page

    def cache_page(self, page: int, key: bytes) -> None:
        """Add `page` to the prefix cache, unless `key` is already cached."""
        if key not in self._pages_by_key:
            self._pages_by_key[key], self._keys_by_page[page] = page, key

    def uncache_page(self, key: bytes) -> None:
        """Remove `key` from the prefix cache. If its page is free, it is allocated next."""
        if (page := self._pages_by_key.pop(key, None)) is not None:
            del self._keys_by_page[page]
            if page in self._free_pages:
                self._free_pages.move_to_end(page, last=False)

    def release_pages(self, pages: Sequence[int]) -> None:
        """Drop one reference to each of a sequence's `pages`.

        Uncached pages are reallocated first. Of the cached ones, the sequence's first page is
        evicted last.
        """
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                self._free_pages[page] = None
                self._free_pages.move_to_end(page, last=page in self._keys_by_page)
