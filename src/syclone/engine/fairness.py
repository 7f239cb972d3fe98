"""The scheduler's policy for sharing slots, KV pages and batch tokens between request groups.

`requests` is always the scheduler's queue, oldest first.
"""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence

from syclone.engine.request import Request, RequestGroup

_SHORT_REQUEST_RATIO = 4
"""A request is short if another one has this many times its tokens left to prefill."""


def iterate_admission_order(
    waiting: Sequence[Request], requests: Sequence[Request]
) -> Iterator[Request]:
    """Yield `waiting`, each from the group that would then have the fewest running requests."""
    counts, entries = _count_running(requests), []
    for index, request in enumerate(waiting):
        group = request.group
        count = counts.get(group, 0)
        counts[group] = count + 1
        entries.append((count, group.turn, index))
    heapq.heapify(entries)
    while entries:
        yield waiting[heapq.heappop(entries)[-1]]


def select_victim(request: Request, requests: Sequence[Request]) -> Request | None:
    """Return the request to preempt so that `request` gets a slot or pages, or None to wait."""
    running = [other for other in requests if other.allocation]
    if paused := [other for other in running if other.is_paused]:
        return paused[-1]
    if not running:
        return None
    counts = _count_running(running)
    newest_of_largest = max(reversed(running), key=lambda other: counts[other.group])
    if request.allocation:
        return None if newest_of_largest is request else newest_of_largest
    if request.group in counts:
        return None
    if counts[newest_of_largest.group] > 1:
        largest = (other for other in running if other.group is newest_of_largest.group)
        return min(largest, key=_get_preemption_cost)
    return running[0] if len(running) == 1 and _can_overtake(request, running[0]) else None


def _count_running(requests: Sequence[Request]) -> Counter[RequestGroup]:
    return Counter([request.group for request in requests if request.allocation])


def _get_preemption_cost(request: Request) -> int:
    """Tokens to recompute: none if the request only waits for its last result."""
    return request.computed_length if request.length < request.max_length else 0


def _can_overtake(request: Request, victim: Request) -> bool:
    """Whether `request` may preempt `victim`, which alone holds the slot or pages that it needs.

    Only a prefill is preempted: it is recomputed in the same chunks, so rounding does not change.
    It must double its progress between preemptions, which bounds the recomputed tokens.
    """
    is_short = _SHORT_REQUEST_RATIO * request.max_length <= victim.length - victim.computed_length
    return is_short and victim.computed_length > 2 * victim.preempted_length
