"""The nodes of a PUCT search. A node's values are for the side to move in its own position."""

from array import array
from heapq import heapify, heappush, heapreplace
from math import inf, log, sqrt

from syclone.chess.board.position import Position

# These are lc0's defaults, which its networks are tuned for.
_CPUCT, _CPUCT_FACTOR, _CPUCT_BASE = 1.745, 3.894, 38739
_FPU_REDUCTION = 0.33
POLICY_TEMPERATURE = 1.359

WIN, DRAW, LOSS = 1, 0, -1

_NO_PRIORS = array("f")


class Node:
    """`children[i]` follows `move_codes[i]`. Moves are expanded in descending order of prior."""

    __slots__ = (
        "children",
        "draw",
        "expanded_prior_sum",
        "mate_plies",
        "move_codes",
        "position",
        "priors",
        "q",
        "result",
        "started_visits",
        "visits",
    )

    def __init__(self, position: Position, q: float = 0.0) -> None:
        self.position, self.q, self.draw = position, q, 0.0
        self.visits = self.started_visits = 0
        """`started_visits` also counts the visits in flight."""
        self.move_codes, self.priors = position.move_codes, _NO_PRIORS
        """`priors` is empty while the evaluation is pending, and in terminal positions."""
        self.children: list[Node] = []
        self.expanded_prior_sum = 0.0
        self.result: int | None = None
        """`WIN`, `DRAW` or `LOSS`, once proven."""
        self.mate_plies = 0

    def set_result(self, result: int, mate_plies: int = 0) -> None:
        self.result, self.mate_plies = result, mate_plies
        self.q, self.draw = result, result == DRAW

    def propagate_results(self) -> None:
        """Set this node's result if the children's results prove one."""
        if wins := [child.mate_plies for child in self.children if child.result == LOSS]:
            self.set_result(WIN, min(wins) + 1)
        elif self.has_only_proven_moves():
            if all(child.result == WIN for child in self.children):
                self.set_result(LOSS, max(child.mate_plies for child in self.children) + 1)
            else:
                self.set_result(DRAW)

    def has_only_proven_moves(self) -> bool:
        children = self.children
        return len(children) == len(self.move_codes) and all(c.result is not None for c in children)

    def get_fpu_value(self) -> float:
        """Return the first-play urgency: the Q that is assumed for an unexpanded move."""
        return self.q - _FPU_REDUCTION * sqrt(self.expanded_prior_sum)

    def distribute_visits(self, visit_count: int, skip_mates: bool = False) -> dict[int, int]:
        """Distribute `visit_count` visits by PUCT, and return the count for each move index.

        Unexpanded moves appear in ascending order. `skip_mates` avoids proven wins and losses.
        """
        children, priors = self.children, self.priors
        scale = _CPUCT + _CPUCT_FACTOR * log(1 + self.visits / _CPUCT_BASE)
        scale *= sqrt(self.visits - 1) if self.visits > 1 else 1
        # A child's Q is the opponent's, so a cost is the negated PUCT score.
        costs = [
            child.q - scale * prior / (1 + child.started_visits)
            for child, prior in zip(children, priors, strict=False)
        ]
        if skip_mates:
            costs = [inf if c.result else cost for c, cost in zip(children, costs, strict=True)]
        child_count = next_index = len(children)
        fpu_cost = -self.get_fpu_value()
        if next_index < len(priors):
            costs.append(fpu_cost - scale * priors[next_index])
        if visit_count == 1:
            return {costs.index(min(costs)): 1}
        heap = list(zip(costs, range(len(costs)), strict=True))
        heapify(heap)
        counts: dict[int, int] = {}
        for _ in range(visit_count):
            i = heap[0][1]
            counts[i] = count = counts.get(i, 0) + 1
            if i < child_count:
                cost = children[i].q - scale * priors[i] / (1 + children[i].started_visits + count)
            else:
                cost = fpu_cost - scale * priors[i] / (1 + count)
            heapreplace(heap, (cost, i))
            if i == next_index and (next_index := next_index + 1) < len(priors):
                heappush(heap, (fpu_cost - scale * priors[next_index], next_index))
        return counts

    def rank_moves(self) -> list[int]:
        """Return move indices, best first: shortest wins, then by visits, then longest losses."""

        def get_sort_key(i: int) -> tuple[int, int, float]:
            if i >= len(self.children):
                return DRAW, 0, -inf
            child = self.children[i]
            if child.result:
                return -child.result, child.result * child.mate_plies, child.visits
            return DRAW, child.visits, -child.q

        return sorted(range(len(self.move_codes)), key=get_sort_key, reverse=True)
