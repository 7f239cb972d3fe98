"""Batched playouts: visits descend the tree together, and their values are backed up together."""

from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from syclone.chess.board.position import Position, PositionFactory
from syclone.chess.network.evaluator import BatchOutput, Network
from syclone.chess.search.tree import DRAW, LOSS, POLICY_TEMPERATURE, Node

MAX_CACHE_ENTRIES = 200_000
_MAX_SELECTION_PASSES = 4
"""Visits that collide at a new node count as one, so filling a batch can take several passes."""

type CachedEvaluation = tuple[float, float, array[int], array[float]]
"""Q, the draw probability, the move codes in descending order of prior, and their priors."""
type _CacheKey = tuple[bytes, int, bool]


class _NodeVisit:
    """The visits of one pass through `node`, and the sums of the values that they back up."""

    __slots__ = ("completed", "depth", "draw_sum", "node", "parent", "q_sum", "requested")

    def __init__(self, node: Node, requested: int, parent: "_NodeVisit | None", depth: int) -> None:
        self.node, self.requested, self.parent, self.depth = node, requested, parent, depth
        self.completed, self.q_sum, self.draw_sum = 0, 0.0, 0.0
        node.started_visits += requested

    def apply_evaluation(self, evaluation: CachedEvaluation) -> None:
        self.q_sum, self.draw_sum, self.node.move_codes, self.node.priors = evaluation
        self.completed = 1


@dataclass
class PlayoutBatch:
    """Playouts that have been selected, but not yet backed up."""

    visit_path: list[_NodeVisit] = field(default_factory=list)
    """Parents precede their children."""
    leaves: list[_NodeVisit] = field(default_factory=list)
    """The visits that await a network evaluation."""
    evaluated: list[tuple[_NodeVisit, CachedEvaluation]] = field(default_factory=list)
    """New nodes with a cache hit and, after `finish_batch`, the leaves too."""
    playout_count: int = 0
    depth_sum: int = 0
    max_depth: int = 0
    wait_for_output: Callable[[], BatchOutput] | None = None

    def record_playouts(self, visit: _NodeVisit, count: int) -> None:
        self.playout_count += count
        self.depth_sum += count * visit.depth
        self.max_depth = max(self.max_depth, visit.depth)


class PlayoutRunner:
    """Caches evaluations by state, halfmove clock and repetition flag, ignoring the history."""

    def __init__(self, network: Network) -> None:
        self._network, self.position_factory = network, PositionFactory(network.input_format)
        self._cache: OrderedDict[_CacheKey, CachedEvaluation] = OrderedDict()

    def start_batch(self, root: Node, max_playouts: int) -> PlayoutBatch:
        """Select up to `max_playouts` playouts, and enqueue the evaluations that they need."""
        batch = PlayoutBatch()
        if not root.priors:
            visit = _NodeVisit(root, 1, None, 0)
            batch.visit_path.append(visit)
            batch.leaves.append(visit)  # Bypasses the cache: the root's moves may be restricted.
            batch.record_playouts(visit, 1)
        for _ in range(_MAX_SELECTION_PASSES if root.priors else 0):
            self._select_playouts(batch, root, max_playouts - batch.playout_count)
            if batch.playout_count >= max_playouts * 7 / 8:
                break
        if batch.leaves:
            positions = [leaf.node.position for leaf in batch.leaves]
            batch.wait_for_output = self._network.submit_batch(positions)
        return batch

    def finish_batch(self, batch: PlayoutBatch) -> None:
        """Wait for the evaluations, and back their values up the tree."""
        if batch.wait_for_output:
            batch.evaluated += self._collect_evaluations(batch.leaves, batch.wait_for_output())
        for visit, evaluation in batch.evaluated:
            visit.apply_evaluation(evaluation)
        for visit in reversed(batch.visit_path):
            node, count, parent = visit.node, visit.completed, visit.parent
            node.started_visits += count - visit.requested
            if not count:
                continue
            node.visits += count
            if node.result is None:
                node.q += (visit.q_sum - count * node.q) / node.visits
                node.draw += (visit.draw_sum - count * node.draw) / node.visits
            if parent:
                parent.completed += count
                parent.q_sum -= visit.q_sum
                parent.draw_sum += visit.draw_sum
                if node.result is not None:
                    parent.node.propagate_results()

    def _select_playouts(self, batch: PlayoutBatch, root: Node, visit_count: int) -> None:
        visit_path = [_NodeVisit(root, visit_count, None, 0)]
        stack = visit_path[:]
        while stack:
            parent = stack.pop()
            node, depth = parent.node, parent.depth + 1
            children = node.children
            for i, count in node.distribute_visits(parent.requested, node is root).items():
                is_new = i == len(children)
                if is_new:
                    position = self.position_factory.apply_move(node.position, node.move_codes[i])
                    children.append(Node(position, -node.get_fpu_value()))
                    node.expanded_prior_sum += node.priors[i]
                child = children[i]
                visit_path.append(visit := _NodeVisit(child, count, parent, depth))
                if is_new and self._expand_leaf(batch, visit):
                    batch.record_playouts(visit, 1)
                elif child.result is not None:
                    visit.completed = count
                    visit.q_sum, visit.draw_sum = count * child.q, count * child.draw
                    batch.record_playouts(visit, count)
                elif child.priors:
                    stack.append(visit)
        batch.visit_path += visit_path

    def _expand_leaf(self, batch: PlayoutBatch, visit: _NodeVisit) -> bool:
        """Add the node created last to `batch`, or return False and set its result if terminal."""
        node, board = visit.node, self.position_factory.board
        position = node.position
        only_minor_pieces = not (board.pawns or board.rooks or board.queens)
        if position.repetition_count >= 2 or (
            only_minor_pieces and board.is_insufficient_material()
        ):
            node.set_result(DRAW)
        elif position.halfmove_clock >= 100:
            node.set_result(LOSS if board.is_checkmate() else DRAW)
        elif evaluation := self._cache.get(_get_cache_key(position)):
            batch.evaluated.append((visit, evaluation))
        elif self.position_factory.generate_moves(position).move_codes:
            batch.leaves.append(visit)
        else:
            node.set_result(LOSS if board.is_check() else DRAW)
        return node.result is None

    def _collect_evaluations(
        self, leaves: list[_NodeVisit], output: BatchOutput
    ) -> list[tuple[_NodeVisit, CachedEvaluation]]:
        """Pair each leaf with its evaluation, moves sorted by prior, and cache all but the root."""
        priors, offsets = output.compute_priors(POLICY_TEMPERATURE), output.offsets
        packed_codes = b"".join([leaf.node.position.move_codes for leaf in leaves])
        # Priors are in [0, 1], so one argsort orders by leaf and then by descending prior.
        order = np.argsort(np.arange(0, 2 * len(leaves), 2).repeat(np.diff(offsets)) - priors)
        sorted_codes = array("I", np.frombuffer(packed_codes, np.uint32)[order].tobytes())
        sorted_priors = array("f", priors[order].tobytes())
        evaluated, cache = [], self._cache
        for leaf, (q, draw, _), (start, stop) in zip(
            leaves, output.values.tolist(), pairwise(offsets), strict=True
        ):
            evaluation = q, draw, sorted_codes[start:stop], sorted_priors[start:stop]
            leaf.node.position.move_codes = evaluation[2]
            evaluated.append((leaf, evaluation))
            if leaf.parent:
                cache[_get_cache_key(leaf.node.position)] = evaluation
        while len(cache) > MAX_CACHE_ENTRIES:
            cache.popitem(last=False)
        return evaluated


def _get_cache_key(position: Position) -> _CacheKey:
    return position.state, position.halfmove_clock, position.is_repetition
