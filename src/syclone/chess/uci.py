"""The Universal Chess Interface. The calling thread reads commands while a worker searches."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import chess

from syclone.chess.board.parsing import MAX_QUOTED_LENGTH, parse_board, parse_move
from syclone.chess.network.evaluator import Network, compute_wdl
from syclone.chess.search.controller import PrincipalVariation, Search, SearchLimits, SearchReport
from syclone.errors import Error, InputError

_SPIN_OPTIONS = {
    "MultiPV": (1, 1, 256),
    "Move Overhead": (100, 0, 60_000),
    "Tree Memory": (2048, 1, 1 << 20),
}
"""The default, minimum and maximum of each."""
_CHECK_OPTIONS = {"UCI_ShowWDL": True, "UCI_Chess960": False, "Ponder": False}
_GO_INTEGERS = ("wtime", "btime", "winc", "binc", "movestogo", "movetime", "nodes", "depth", "mate")
_GO_FLAGS = ("infinite", "ponder", "searchmoves")
_MAX_MOVES_TO_GO = 25
"""The remaining clock time is divided over at most this many moves."""


@dataclass
class _GoCommand:
    """The state of one `go` command."""

    limits: SearchLimits
    move_seconds: float
    """Counted from `go`, or from `ponderhit`."""
    bestmove_allowed: threading.Event
    """A pondering or infinite search withholds `bestmove` until this is set."""
    is_bounded: bool
    """Whether the search ends without `stop`, once it is no longer pondering."""

    def stop_search(self) -> None:
        self.limits.nodes = 0
        self.bestmove_allowed.set()


class UciEngine:
    """Calls `load_network` when it first needs the network, so `uci` is answered immediately."""

    def __init__(
        self, load_network: Callable[[], Network], write_line: Callable[[str], None]
    ) -> None:
        self._load_network, self._write_line = load_network, write_line
        self._write_lock = threading.Lock()
        self._options = {name: values[0] for name, values in _SPIN_OPTIONS.items()} | _CHECK_OPTIONS
        self._board: chess.Board | None = chess.Board()
        self._network: Network | None = None
        self._search: Search | None = None
        self._executor = ThreadPoolExecutor(1)
        self._active_searches: list[tuple[_GoCommand, Future[None]]] = []
        self._handlers: dict[str, Callable[[list[str]], None]] = {
            "uci": self._handle_uci,
            "isready": self._handle_isready,
            "setoption": self._handle_setoption,
            "ucinewgame": self._handle_ucinewgame,
            "position": self._handle_position,
            "go": self._handle_go,
            "stop": self._handle_stop,
            "ponderhit": self._handle_ponderhit,
            "debug": lambda _: None,
        }

    def process_commands(self, lines: Iterable[str]) -> None:
        """Execute commands until `quit`. At the end of the input, bounded searches still finish."""
        commands = {*self._handlers, "quit"}
        try:
            for line in lines:
                tokens = line.removeprefix("\ufeff").split()
                # The protocol requires that unknown tokens before a command be skipped.
                start = next((i for i, token in enumerate(tokens) if token in commands), None)
                if start is not None and tokens[start] == "quit":
                    return
                try:
                    if start is not None:
                        self._handlers[tokens[start]](tokens[start + 1 :])
                    elif tokens:
                        raise InputError(f"unknown command {tokens[0][:MAX_QUOTED_LENGTH]!r}")
                except InputError as error:
                    self._send_error(error)
            self._stop_unbounded_searches()
            for _, future in self._active_searches:
                future.result()
        finally:
            self._handle_stop([])
            self._executor.shutdown()

    def _send_line(self, line: str) -> None:
        with self._write_lock:
            self._write_line(line)

    def _send_error(self, error: Exception) -> None:
        self._send_line(f"info string error: {error}")

    def _handle_uci(self, _: list[str]) -> None:
        self._send_line("id name syclone")
        self._send_line("id author the syclone project")
        for name, (default, minimum, maximum) in _SPIN_OPTIONS.items():
            self._send_line(
                f"option name {name} type spin default {default} min {minimum} max {maximum}"
            )
        for name, default in _CHECK_OPTIONS.items():
            self._send_line(f"option name {name} type check default {str(default).lower()}")
        self._send_line("uciok")

    def _handle_isready(self, _: list[str]) -> None:
        self._get_search()
        self._send_line("readyok")

    def _get_search(self) -> Search:
        if self._network is None:
            try:
                self._network = self._load_network()
                self._network.warm_up()
            except Error as error:
                self._send_error(error)
                raise Error(error) from error  # Fatal: no later command can recover from it.
        self._search = self._search or Search(self._network)
        return self._search

    def _handle_setoption(self, tokens: list[str]) -> None:
        requested, value = (" ".join(part) for part in _split_tokens(tokens[1:], "value"))
        name = next((name for name in self._options if name.lower() == requested.lower()), None)
        if name is None or tokens[0] != "name":
            raise InputError(f"there is no option {requested[:MAX_QUOTED_LENGTH]!r}")
        if name in _CHECK_OPTIONS:
            if value.lower() not in ("true", "false"):
                raise InputError(f"{name} must be true or false")
            self._options[name] = value.lower() == "true"
        else:
            _, minimum, maximum = _SPIN_OPTIONS[name]
            if not minimum <= _parse_integer(name, value) <= maximum:
                raise InputError(f"{name} must be from {minimum} to {maximum}")
            self._options[name] = int(value)

    def _handle_ucinewgame(self, _: list[str]) -> None:
        self._search, self._board = None, chess.Board()

    def _handle_position(self, tokens: list[str]) -> None:
        self._board = None  # If parsing fails, `go` must not search the previous position.
        start, moves = _split_tokens(tokens, "moves")
        if start != ["startpos"] and start[:1] != ["fen"]:
            raise InputError("position requires startpos or fen, optionally followed by moves")
        fen = " ".join(start[1:]) if start[0] == "fen" else start[0]
        self._board = parse_board(fen, moves, bool(self._options["UCI_Chess960"]))

    def _handle_go(self, tokens: list[str]) -> None:
        start_time, search, board = time.perf_counter(), self._get_search(), self._board
        self._stop_unbounded_searches()
        try:
            if board is None:
                raise InputError("there is no valid position")
            go, root_moves = self._parse_go(board, tokens)
        except InputError as error:
            self._send_error(error)
            self._executor.submit(self._send_line, "bestmove 0000")
            return
        if "ponder" not in tokens:
            go.limits.deadline = start_time + go.move_seconds
        if "ponder" not in tokens and "infinite" not in tokens:
            go.bestmove_allowed.set()
        for entry in [entry for entry in self._active_searches if entry[1].done()]:
            self._active_searches.remove(entry)
            entry[1].result()
        options = dict(self._options)
        future = self._executor.submit(self._run_search, search, board, go, root_moves, options)
        self._active_searches.append((go, future))

    def _parse_go(
        self, board: chess.Board, tokens: list[str]
    ) -> tuple[_GoCommand, list[chess.Move]]:
        """Return the command, and its `searchmoves`."""
        values, root_moves, key = {}, [], ""
        for token in [*tokens, "ponder"]:  # The sentinel turns a missing integer into an error.
            if key in _GO_INTEGERS:
                values[key], key = _parse_integer(key, token), ""
            elif token in _GO_INTEGERS + _GO_FLAGS:
                key = token
            elif key == "searchmoves":
                root_moves.append(parse_move(board, token))
        seconds = values.get("movetime", math.inf) / 1000
        limits = SearchLimits(values.get("nodes", math.inf), depth=values.get("depth", math.inf))
        limits.mate = values.get("mate", 0)
        side = "w" if board.turn else "b"
        if f"{side}time" in values:
            remaining_ms = max(0, values[f"{side}time"] - self._options["Move Overhead"])
            increment_ms = max(0, values.get(f"{side}inc", 0))
            moves_to_go = min(_MAX_MOVES_TO_GO, max(1, values.get("movestogo", _MAX_MOVES_TO_GO)))
            budget_ms = min(remaining_ms / moves_to_go + 0.8 * increment_ms, remaining_ms / 2)
            seconds = min(seconds, budget_ms / 1000 if board.legal_moves.count() > 1 else 0)
            limits.mate = max(limits.mate, 1)
        if "infinite" in tokens:
            limits, seconds = SearchLimits(), math.inf
        is_bounded = min(seconds, limits.nodes, limits.depth) < math.inf or limits.mate > 0
        return _GoCommand(limits, seconds, threading.Event(), is_bounded), root_moves

    def _run_search(
        self,
        search: Search,
        board: chess.Board,
        go: _GoCommand,
        root_moves: list[chess.Move],
        options: dict[str, int],
    ) -> None:
        def send_report(report: SearchReport) -> None:
            for rank, variation in enumerate(report.variations, 1):
                self._send_line(_format_info(report, rank, variation, bool(options["UCI_ShowWDL"])))

        best_move = "0000"
        try:
            search.tree_megabytes = options["Tree Memory"]
            multipv = options["MultiPV"]
            report = search.search_position(board, go.limits, multipv, root_moves, send_report)
            send_report(report)
            if report.variations:
                best_move = " ponder ".join(move.uci() for move in report.variations[0].moves[:2])
            else:
                self._send_line(f"info depth 0 score {'mate 0' if board.is_check() else 'cp 0'}")
            go.bestmove_allowed.wait()
        except Exception as error:
            self._send_error(error)
            raise
        finally:
            self._send_line(f"bestmove {best_move}")

    def _handle_stop(self, _: list[str]) -> None:
        for go, _future in self._active_searches:
            go.stop_search()

    def _stop_unbounded_searches(self) -> None:
        for go, _ in self._active_searches:
            if not (go.is_bounded and go.bestmove_allowed.is_set()):
                go.stop_search()

    def _handle_ponderhit(self, _: list[str]) -> None:
        for go, _future in self._active_searches:
            if go.is_bounded and not go.bestmove_allowed.is_set():
                go.limits.deadline = time.perf_counter() + go.move_seconds
                go.bestmove_allowed.set()


def _split_tokens(tokens: list[str], separator: str) -> tuple[list[str], list[str]]:
    index = tokens.index(separator) if separator in tokens else len(tokens)
    return tokens[:index], tokens[index + 1 :]


def _parse_integer(name: str, text: str) -> int:
    if not (text.removeprefix("-").isdecimal() and len(text) <= 20):
        raise InputError(f"{name} requires an integer")
    return int(text)


def _format_info(
    report: SearchReport, rank: int, variation: PrincipalVariation, show_wdl: bool
) -> str:
    centipawns = round(90 * math.tan(1.5637541897 * variation.q))  # This is lc0's scale.
    score = f"mate {variation.mate}" if variation.mate else f"cp {centipawns}"
    if show_wdl:
        win, _, loss = (round(1000 * p) for p in compute_wdl(variation.q, variation.draw))
        loss = min(loss, 1000 - win)
        score += f" wdl {win} {1000 - win - loss} {loss}"
    nodes_per_second = round(report.node_count / max(report.seconds, 1e-6))
    moves = " ".join(move.uci() for move in variation.moves)
    return (
        f"info depth {report.mean_depth} seldepth {report.max_depth} multipv {rank} score {score}"
        f" nodes {report.node_count} nps {nodes_per_second}"
        f" time {round(1000 * report.seconds)} pv {moves}"
    )
