"""PUCT search. The network has random weights, so every result is due to the search alone."""

import gc
import itertools
from dataclasses import replace
from types import SimpleNamespace

import chess
import pytest
from support.lc0 import tiny_networks

import syclone.chess
from syclone.chess.board.parsing import parse_board
from syclone.chess.search import playouts
from syclone.chess.search.controller import Search, SearchLimits

MATE_IN_TWO = "kbK5/pp6/1P6/8/8/8/8/R7 w - - 0 1"


@pytest.fixture(autouse=True)
def _fake_clock(monkeypatch):
    """Batch sizes depend on measured time, which would make searches nondeterministic."""
    clock = SimpleNamespace(perf_counter=itertools.count(0, 1e-4).__next__)
    monkeypatch.setattr("syclone.chess.search.controller.time", clock)


@pytest.fixture(scope="module", params=["sequential", "pipelined"])
def network(tmp_path_factory, request):
    path = tiny_networks.write_net_file(
        tmp_path_factory.mktemp("search") / "net.pb", tiny_networks.build_tower_net()
    )
    with syclone.chess.load(path, "cpu", batch_size=32, threads=1) as network:
        if request.param == "pipelined":  # On a GPU, two batches are in flight.
            network.device = replace(network.device, kind="discrete")
        yield network


def search_variations(network, fen, moves="", nodes=2000, **options):
    board = parse_board(fen, moves.split())
    return Search(network).search_position(board, SearchLimits(nodes), **options).variations


def search_single_move(network, fen, moves, move):
    return search_variations(network, fen, moves, 50, root_moves=[chess.Move.from_uci(move)])[0]


def iterate_subtree(node):
    yield node
    for child in node.children:
        yield from iterate_subtree(child)


@pytest.mark.parametrize("nodes", [1, 2, 33, 500])
def test_visit_counts_are_consistent(network, nodes):
    search = Search(network)
    report = search.search_position(chess.Board(), SearchLimits(nodes), multipv=99)
    assert (report.node_count, len(report.variations)) == (nodes, 20)
    assert sum(variation.visits for variation in report.variations) == nodes - 1
    for node in iterate_subtree(search._previous_tree[2]):
        assert node.started_visits == node.visits > 0
        if node.result is None:
            assert node.visits == 1 + sum(child.visits for child in node.children)


def test_q_is_mean_of_subtree_evaluations(network):
    search, board, values = Search(network), chess.Board(), []
    search.search_position(board, SearchLimits(30))

    def collect_values(node, sign):
        values.append(sign * network.evaluate([board])[0].q)
        for code, child in zip(node.move_codes, node.children, strict=False):
            board.push(node.position.decode_move(code, False))
            collect_values(child, -sign)
            board.pop()

    collect_values(root := search._previous_tree[2], 1)
    assert root.q == pytest.approx(sum(values) / 30, abs=1e-5)


def test_single_node_search_plays_highest_prior(network):
    policy = network.evaluate([chess.Board()])[0].policy
    assert search_variations(network, "startpos", nodes=1)[0].moves == [max(policy, key=policy.get)]


def test_mates_are_proven_for_both_sides(network):
    (variation,) = search_variations(network, MATE_IN_TWO)
    assert (variation.mate, variation.q, variation.moves[0].uci()) == (2, 1, "a1a6")
    board = chess.Board(MATE_IN_TWO)
    for move in variation.moves:
        board.push(move)
    assert board.is_checkmate()
    assert search_variations(network, MATE_IN_TWO, "a1a6")[0].mate == -1
    assert search_variations(network, "7k/5P1p/6pK/6P1/8/8/8/8 w", nodes=100)[0].mate == 1


def test_rule_based_draws_are_terminal(network):
    shuffle = "g1f3 g8f6 f3g1 f6g8 g1f3 g8f6 f3g1"
    for fen, moves, move in [
        ("startpos", shuffle, "f6g8"),
        # The first occurrence has an en passant square on which no capture is possible.
        ("4k3/8/8/8/4P3/8/8/4K3 b - e3 0 1", "e8d8 e1d1 d8e8 d1e1 e8d8 e1d1 d8e8", "d1e1"),
        ("k7/8/1K6/8/8/8/8/7R w - - 99 90", "", "h1h2"),
        ("k7/8/1K6/8/8/8/8/2Q5 w - - 0 90", "", "c1c7"),
        ("k7/8/8/8/8/8/1r6/KN6 w - - 0 90", "", "a1b2"),
    ]:
        variation = search_single_move(network, fen, moves, move)
        assert (variation.q, variation.draw, len(variation.moves)) == (0, 1, 1), fen
    assert search_single_move(network, "startpos", "g1f3 g8f6 f3g1", "f6g8").draw < 1
    assert search_single_move(network, "k7/8/1K6/8/8/8/8/7R w - - 98 90", "", "h1h2").moves[1:]
    assert search_single_move(network, "k7/8/1K6/8/8/8/8/7R w - - 99 90", "", "h1h8").mate == 1


def test_search_continues_after_unclaimed_draw(network):
    search, board = Search(network), chess.Board("k7/8/1K6/8/8/8/P7/7R w - - 99 90")
    search.search_position(board, SearchLimits(100))
    board.push_uci("h1h2")
    assert (
        search.search_position(board, SearchLimits(10)).variations[0].moves[0] in board.legal_moves
    )


def test_subtree_and_cache_are_reused(network):
    search, board = Search(network), chess.Board()
    (variation,) = search.search_position(board, SearchLimits(400)).variations
    board.push(variation.moves[0])
    report = search.search_position(board, SearchLimits(10), multipv=99)
    assert sum(x.visits for x in report.variations) == variation.visits - 1 + 10
    restarted = search.search_position(chess.Board(), SearchLimits(100), multipv=99)
    assert sum(x.visits for x in restarted.variations) == 99
    assert restarted.evaluation_count < 20


def test_tree_and_cache_sizes_are_bounded(network, monkeypatch):
    monkeypatch.setattr(playouts, "MAX_CACHE_ENTRIES", 50)
    search = Search(network, tree_megabytes=1)
    assert 500 < search.search_position(chess.Board(), SearchLimits()).node_count < 1000
    assert len(search._playout_runner._cache) == 50


def test_search_creates_no_reference_cycles(network):
    """The engine runs without the garbage collector."""
    network.warm_up()
    search = Search(network)
    search.search_position(chess.Board(), SearchLimits(300))
    gc.collect()
    gc.disable()
    try:
        search.search_position(chess.Board(MATE_IN_TWO), SearchLimits(300))
        assert gc.collect() < 30
    finally:
        gc.enable()
