"""The UCI engine and the other chess commands, run as subprocesses."""

import json
import subprocess
import sys
import time

import chess
import chess.engine
import pytest
from support.lc0 import tiny_networks
from support.lc0.reference import ReferenceNetwork

COMMAND = [sys.executable, "-m", "syclone", "chess"]
OPTIONS = ["--device", "cpu", "--threads", "1"]
pytestmark = pytest.mark.xdist_group("uci")


@pytest.fixture(scope="module")
def network_path(tmp_path_factory):
    return tiny_networks.write_net_file(
        tmp_path_factory.mktemp("uci") / "Абв 田中.pb.gz", tiny_networks.build_tower_net()
    )


@pytest.fixture(scope="module")
def engine(network_path):
    command = [*COMMAND, "uci", str(network_path), *OPTIONS]
    with chess.engine.SimpleEngine.popen_uci(command, timeout=120) as engine:
        engine.ping()
        yield engine


def run_command(*args, stdin=b""):
    """Return the exit status, and the lines of stdout and of stderr."""
    command = [*COMMAND, *map(str, args)]
    process = subprocess.run(command, input=stdin, capture_output=True, timeout=200)
    stdout, stderr = process.stdout.decode(), process.stderr.decode()
    return process.returncode, stdout.splitlines(), stderr.splitlines()


@pytest.mark.parametrize("chess960", [False, True])
def test_full_game_stays_within_clock(engine, chess960):
    """Most of each clock is reserved as overhead, so that a busy machine cannot lose on time."""
    board = chess.Board.from_chess960_pos(10) if chess960 else chess.Board()
    engine.configure({"Move Overhead": 19_500})
    clocks = [20.0, 20.0]
    while not board.is_game_over(claim_draw=True):
        limit = chess.engine.Limit(white_clock=clocks[1], black_clock=clocks[0])
        start_time = time.perf_counter()
        played = engine.play(board, limit, game=chess960)
        clocks[board.turn] -= time.perf_counter() - start_time
        assert played.move in board.legal_moves
        assert clocks[board.turn] > 0
        board.push(played.move)


def test_mate_in_two_is_found_and_played(engine):
    board = chess.Board("kbK5/pp6/1P6/8/8/8/8/R7 w - - 0 1")
    score = engine.analyse(board, chess.engine.Limit(mate=2))["score"]
    assert score.white() == chess.engine.Mate(2)
    for _ in range(3):
        board.push(engine.play(board, chess.engine.Limit(nodes=100)).move)
    assert board.is_checkmate()
    assert engine.analyse(board, chess.engine.Limit(nodes=1))["score"].is_mate()


def test_multipv_reports_distinct_moves_with_wdl(engine):
    lines = engine.analyse(chess.Board(), chess.engine.Limit(nodes=200), multipv=3, game="new")
    assert len({line["pv"][0] for line in lines}) == 3
    assert [(line["nodes"], line["wdl"].white().total()) for line in lines] == [(200, 1000)] * 3


def test_movetime_depth_searchmoves_and_ponder(engine):
    board, root_moves = chess.Board(), [chess.Move.from_uci("h2h3")]
    assert (
        engine.play(board, chess.engine.Limit(time=0.05), root_moves=root_moves).move
        == root_moves[0]
    )
    assert engine.analyse(board, chess.engine.Limit(depth=2))["depth"] == 2
    for _ in range(4):
        board.push(engine.play(board, chess.engine.Limit(nodes=20), ponder=True).move)


def test_infinite_search_waits_for_stop(engine):
    with engine.analysis(chess.Board()) as analysis:
        assert analysis.get()["nodes"] > 0
        analysis.stop()
        assert analysis.wait().move in chess.Board().legal_moves


def test_engine_survives_malformed_commands(network_path):
    script = [
        (b"\xef\xbb\xbfjunk isready", "readyok"),
        (b"\xff\xfe\0 what", "unknown command"),
        (b"setoption", "no option"),
        (b"setoption name Threads value 2", "no option 'Threads'"),
        (b"setoption name multipv value 0", "from 1 to 256"),
        (b"setoption name MultiPV value " + b"9" * 5000, "requires an integer"),
        (b"setoption name Ponder value 1", "true or false"),
        (b"position", "startpos or fen"),
        (b"position fen 8/8 w", "not a FEN"),
        (b"position fen 8/8/8/8/8/8/8/8 w - - 0 1", "not legal"),
        (b"position startpos moves e2e4 e2e4", "'e2e4' is not a legal move"),
        (b"position startpos moves 0000", "not a legal move"),
        (b"go nodes 5", "no valid position"),
        (b"\r\nstop\r\nponderhit\r\nposition startpos\r\ngo nodes", "nodes requires an integer"),
        (b"go searchmoves e2e5", "not a legal move"),
    ]
    valid = [b"go wtime -5 btime 0 movestogo 0", b"go ponder nodes 9", b"ponderhit", b"go infinite"]
    text = b"\r\n".join([*(line for line, _ in script), *valid])
    status, lines, errors = run_command("uci", network_path, *OPTIONS, stdin=text)
    assert (status, errors) == (0, [])
    responses = [line for line in lines if not line.startswith(("bestmove", "info depth"))]
    for line, (_, expected) in zip(responses, script, strict=True):
        assert expected in line
    moves = [line.split()[1] for line in lines if line.startswith("bestmove")]
    assert moves[:3] == ["0000"] * 3
    assert [chess.Move.from_uci(x) in chess.Board().legal_moves for x in moves[3:]] == [True] * 3


def test_eval_prints_board_wdl_and_top_moves(network_path):
    board = chess.Board()
    board.push_uci("e2e4")
    q, draw, _, policy = ReferenceNetwork(tiny_networks.build_tower_net())(board)
    _, lines, _ = run_command(
        "eval", network_path, "startpos", "--moves", "e2e4", "--top", 2, *OPTIONS
    )
    assert lines[4] == "4  . . . . P . . ."
    assert lines[10].startswith(f"Black to move: win {(1 - draw + q) / 2:.1%}, draw {draw:.1%}")
    top_moves = sorted(policy, key=policy.get, reverse=True)[:2]
    assert [line.split()[0] for line in lines[12:]] == list(map(board.san, top_moves))
    result = json.loads(
        run_command("eval", network_path, chess.STARTING_FEN, "--json", *OPTIONS)[1][0]
    )
    assert result["q"] == pytest.approx(
        ReferenceNetwork(tiny_networks.build_tower_net())(chess.Board())[0], abs=1e-4
    )


def test_bench_reports_batch_and_search_rates(network_path):
    arguments = (
        "bench",
        network_path,
        "-b",
        "1,5",
        "--seconds",
        0,
        "--search",
        0.1,
        "--json",
        *OPTIONS,
    )
    result = json.loads(run_command(*arguments)[1][0])
    assert list(result["evaluations"]) == ["1", "5"]
    assert result["search_nodes"] >= result["search_evaluations"] > 0


def test_invalid_arguments_print_one_error_line(network_path):
    for arguments, expected in [
        (("eval", network_path, "nonsense"), "not a FEN"),
        (("uci", __file__), "not an lc0 network"),
        (("uci", network_path, "--device", "abacus"), "unknown device"),
        (("bench", network_path, "-b", "0"), "--batches"),
    ]:
        status, _, (line,) = run_command(*arguments, stdin=b"isready\n")
        assert status == 1
        assert expected in line
