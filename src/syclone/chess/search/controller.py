"""Runs a search for the best move: its limits, batch sizing, tree reuse and reports."""

import math
import time
from array import array
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass

import chess

from syclone.chess.board.parsing import validate_board
from syclone.chess.network.evaluator import Network
from syclone.chess.search.playouts import PlayoutBatch, PlayoutRunner
from syclone.chess.search.tree import WIN, Node

_NODE_BYTES = 1500
"""The approximate size of a node, with its position and moves."""
_MAX_BATCH_SECONDS = 0.05
"""The target for a batch's duration, so that a search can stop promptly."""
_REPORT_INTERVAL_SECONDS = 0.5
_MIN_VISITS_PER_PLAYOUT = 4
"""Caps a batch relative to the root's visits, since its playouts are selected without feedback."""


@dataclass
class SearchLimits:
    """A search ends at the first limit that it reaches. Another thread may change them."""

    nodes: float = math.inf
    deadline: float = math.inf
    """A value of `time.perf_counter`."""
    depth: float = math.inf
    """The mean depth of the playouts, in plies."""
    mate: int = 0
    """Stop on proving a mate in at most this many moves."""


@dataclass(frozen=True)
class PrincipalVariation:
    """A root move and its best continuation. Values are for the side that makes the move."""

    moves: list[chess.Move]
    visits: int
    q: float
    draw: float
    mate: int | None
    """Moves to a proven mate, negative if the side to move is mated."""


@dataclass(frozen=True)
class SearchReport:
    variations: list[PrincipalVariation]
    """Best first. Empty if there is no legal move."""
    node_count: int
    """Playouts, including those that end in a cache hit or a terminal position."""
    evaluation_count: int
    seconds: float
    mean_depth: int
    max_depth: int


class Search:
    """Keeps its evaluation cache between runs, and the subtree of the next position if any."""

    def __init__(self, network: Network, tree_megabytes: int = 2048) -> None:
        self._network, self.tree_megabytes = network, tree_megabytes
        self._playout_runner = PlayoutRunner(network)
        self._previous_tree: tuple[chess.Board, list[chess.Move], Node] | None = None
        """The last run's initial board, the moves played from it, and the root."""
        self._estimated_tree_size = 0
        """In nodes."""
        self._seconds_per_evaluation = _MAX_BATCH_SECONDS

    def search_position(
        self,
        board: chess.Board,
        limits: SearchLimits,
        multipv: int = 1,
        root_moves: Collection[chess.Move] = (),
        on_progress: Callable[[SearchReport], None] | None = None,
    ) -> SearchReport:
        """Search `root_moves`, or all legal moves if it is empty, and report the best `multipv`.

        The root is evaluated regardless of `limits`.
        """
        start_time = report_time = batch_end_time = time.perf_counter()
        validate_board(board)
        root = self._get_root(board, root_moves)
        node_count = evaluation_count = depth_sum = max_depth = 0

        def build_report() -> SearchReport:
            best = [_build_variation(root, i, board.chess960) for i in root.rank_moves()[:multipv]]
            seconds = time.perf_counter() - start_time
            mean_depth = max(1, depth_sum // max(1, node_count))
            return SearchReport(
                best, node_count, evaluation_count, seconds, mean_depth, max(mean_depth, max_depth)
            )

        # While a GPU evaluates one batch, the host selects the next.
        in_flight: deque[PlayoutBatch] = deque()
        max_in_flight = 2 if self._network.device.is_gpu else 1
        while root.move_codes:
            pending_count = sum(batch.playout_count for batch in in_flight)
            size = self._choose_batch_size(root, limits, node_count + pending_count, pending_count)
            if depth_sum >= limits.depth * max(1, node_count):
                size = 0
            if size if root.priors else not in_flight:
                in_flight.append(self._playout_runner.start_batch(root, size))
                if len(in_flight) < max_in_flight:
                    continue
            if not in_flight:
                break
            self._playout_runner.finish_batch(batch := in_flight.popleft())
            node_count += batch.playout_count
            evaluation_count += len(batch.leaves)
            depth_sum, max_depth = depth_sum + batch.depth_sum, max(max_depth, batch.max_depth)
            self._estimated_tree_size += len(batch.evaluated)
            previous_end_time, batch_end_time = batch_end_time, time.perf_counter()
            measured = (batch_end_time - previous_end_time) / max(1, len(batch.leaves))
            # The estimate rises immediately, but falls by at most half per batch.
            self._seconds_per_evaluation = max(self._seconds_per_evaluation / 2, measured)
            if on_progress and batch_end_time - report_time > _REPORT_INTERVAL_SECONDS:
                report_time = batch_end_time
                on_progress(build_report())
        if not root_moves:
            self._previous_tree = board.root(), board.move_stack[:], root
        return build_report()

    def _choose_batch_size(
        self, root: Node, limits: SearchLimits, started_count: int, pending_count: int
    ) -> int:
        """Return the next batch's playout count, or 0 if the search is over.

        `started_count` playouts have been selected so far, of which `pending_count` are in flight.
        """
        if root.has_only_proven_moves() or (
            root.result == WIN and root.mate_plies < 2 * limits.mate
        ):
            return 0
        network, seconds_per_evaluation = self._network, self._seconds_per_evaluation
        seconds = limits.deadline - time.perf_counter() - pending_count * seconds_per_evaluation
        is_tree_full = self._estimated_tree_size * _NODE_BYTES > self.tree_megabytes << 20
        if is_tree_full or (started_count and seconds < seconds_per_evaluation):
            return 0
        time_bound = max(1, int(min(_MAX_BATCH_SECONDS, seconds / 2) / seconds_per_evaluation))
        size = min(time_bound, root.visits // _MIN_VISITS_PER_PLAYOUT + 1, network.batch_size)
        if network.get_bucket_size(size) != size:
            size = network.get_bucket_size(size * 2 // 3)
        return max(0, int(min(size, limits.nodes - started_count)))

    def _get_root(self, board: chess.Board, root_moves: Collection[chess.Move]) -> Node:
        """Return the previous tree's node for `board` if it can be reused, else a new node."""
        previous_tree, self._previous_tree = self._previous_tree, None
        if previous_tree and not root_moves:
            initial_board, played, old_root = previous_tree
            if initial_board == board.root() and board.move_stack[: len(played)] == played:
                root = _find_descendant(old_root, board.move_stack[len(played) :], board.chess960)
                if root and root.priors:
                    size = self._estimated_tree_size
                    self._estimated_tree_size = size * root.visits // old_root.visits
                    return root
        self._estimated_tree_size = 0
        position = self._playout_runner.position_factory.encode_board(board)
        if root_moves:
            codes = [
                code
                for code in position.move_codes
                if position.decode_move(code, board.chess960) in root_moves
            ]
            position.move_codes = array("I", codes)
        return Node(position)


def _find_descendant(node: Node, moves: list[chess.Move], chess960: bool) -> Node | None:
    for move in moves:
        codes = node.move_codes[: len(node.children)]
        expanded_moves = [node.position.decode_move(code, chess960) for code in codes]
        if move not in expanded_moves:
            return None
        node = node.children[expanded_moves.index(move)]
    return node


def _build_variation(root: Node, move_index: int, chess960: bool) -> PrincipalVariation:
    moves, node, i = [], root, move_index
    while True:
        moves.append(node.position.decode_move(node.move_codes[i], chess960))
        if i >= len(node.children) or not node.children[i].children:
            break
        node = node.children[i]
        i = node.rank_moves()[0]
    if move_index >= len(root.children) or not root.children[move_index].visits:
        return PrincipalVariation(moves, 0, root.q, root.draw, None)
    child = root.children[move_index]
    mate = -child.result * (child.mate_plies // 2 + 1) if child.result else None
    return PrincipalVariation(moves, child.visits, -child.q, child.draw, mate)
