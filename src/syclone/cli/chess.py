"""`syclone chess`: evaluate, benchmark and play with Leela Chess Zero networks."""

import gc
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from syclone.cli import options
from syclone.errors import InputError

chess = typer.Typer(help="Evaluate and play with Leela Chess Zero networks.", no_args_is_help=True)

Net = Annotated[Path, typer.Argument(metavar="NET", help="An lc0 network: .pb.gz or .pb.")]
Device = Annotated[
    str | None,
    typer.Option(
        help="auto, a backend such as cuda, or a device id. [default: SYCLONE_DEVICE or auto]"
    ),
]
Precision = Annotated[str, typer.Option(help="fp32, or fp16, which is much faster on GPUs.")]
PolicyHead = Annotated[str, typer.Option(help="vanilla, optimistic, soft or opponent.")]
ValueHead = Annotated[str, typer.Option(help="winner, q or st.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_BAR_WIDTH = 20
_DEFAULT_BATCH_SIZE = 256


@chess.command("eval")
def evaluate_position(
    net: Net,
    fen: Annotated[str, typer.Argument(metavar="FEN", help="In quotes.")] = "startpos",
    moves: Annotated[str, typer.Option(help='Played from FEN, as "e2e4 e7e5".')] = "",
    top: Annotated[int, typer.Option(min=1, help="How many moves to show.")] = 5,
    chess960: Annotated[bool, typer.Option("--chess960", help="Castle as in Chess960.")] = False,
    as_json: Json = False,
    device: Device = None,
    precision: Precision = "fp32",
    threads: options.Threads = None,
    policy_head: PolicyHead = "vanilla",
    value_head: ValueHead = "winner",
) -> None:
    """Show a network's evaluation of a position, without a search."""
    from syclone.chess import load
    from syclone.chess.board.parsing import parse_board

    board = parse_board(fen, moves.split(), chess960)
    heads = {"policy_head": policy_head, "value_head": value_head}
    with load(net, device, precision, batch_size=1, threads=threads, **heads) as network:
        (evaluation,) = network.evaluate([board])
    ranked = sorted(evaluation.policy.items(), key=lambda item: -item[1])
    if as_json:
        policy = {move.uci(): probability for move, probability in ranked}
        fields = {"fen": board.fen(), **vars(evaluation), "wdl": evaluation.wdl, "policy": policy}
        print(json.dumps(fields))
        return
    for rank, row in zip("87654321", str(board).splitlines(), strict=True):
        print(f"{rank}  {row}")
    print("   a b c d e f g h\n")
    side = "White" if board.turn else "Black"
    if not ranked:
        print(f"{side} is {'checkmated' if board.is_check() else 'stalemated'}.")
        return
    plies = f", {evaluation.moves_left:.0f} plies left" * bool(evaluation.moves_left)
    print("{} to move: win {:.1%}, draw {:.1%}, loss {:.1%}".format(side, *evaluation.wdl), end="")
    print(f" (Q {evaluation.q:+.3f}{plies})\n")
    for move, probability in ranked[:top]:
        bar = "#" * round(_BAR_WIDTH * probability)
        print(f"{board.san(move):8}{probability:6.1%}  {bar}".rstrip())


@chess.command("bench")
def run_benchmark(
    net: Net,
    batches: Annotated[str, typer.Option("--batches", "-b", help="Batch sizes.")] = "1,16,64,256",
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="For each batch size.")] = 1,
    search: Annotated[float, typer.Option(min=0, max=3600, help="Seconds of search.")] = 8,
    as_json: Json = False,
    device: Device = None,
    precision: Precision = "fp32",
    threads: options.Threads = None,
) -> None:
    """Measure evaluation throughput at each batch size, and search speed."""
    from syclone.chess import load
    from syclone.chess.bench import measure_throughput, run_benchmark_searches

    if not all(x.strip().isdecimal() and len(x) < 9 and int(x) for x in batches.split(",")):
        raise InputError(f"--batches must be comma-separated positive integers, not '{batches}'")
    sizes = [int(part) for part in batches.split(",")]
    gc.disable()  # The search tree has no reference cycles, and scanning it is slow.
    batch_size = max(_DEFAULT_BATCH_SIZE, *sizes)
    with load(net, device, precision, batch_size=batch_size, threads=threads) as network:
        info = network.device
        print(f"{net.name} in {precision} on {info.id} ({info.name})", file=sys.stderr)
        speeds = {size: measure_throughput(network, size, seconds) for size in sizes}
        reports = list(run_benchmark_searches(network, search)) if search else []
    elapsed = sum(report.seconds for report in reports)
    node_rate = sum(x.node_count for x in reports) / elapsed if reports else None
    evaluation_rate = sum(x.evaluation_count for x in reports) / elapsed if reports else None
    if as_json:
        results = {
            "evaluations": speeds,
            "search_nodes": node_rate,
            "search_evaluations": evaluation_rate,
        }
        print(json.dumps({"device": info.id, "precision": precision, **results}))
        return
    print("| batch |       ms | evaluations/s |\n| ----: | -------: | ------------: |")
    for size, speed in speeds.items():
        print(f"| {size:5} | {1000 * size / speed:8.3f} | {speed:13,.0f} |")
    if reports:
        print(f"\nsearch: {node_rate:,.0f} nodes/s, of which {evaluation_rate:,.0f} are evaluated")


@chess.command("uci")
def run_uci_engine(
    net: Net,
    device: Device = None,
    precision: Precision = "fp32",
    threads: options.Threads = None,
    batch_size: Annotated[
        int, typer.Option(help="Maximum positions per batch.")
    ] = _DEFAULT_BATCH_SIZE,
    policy_head: PolicyHead = "vanilla",
    value_head: ValueHead = "winner",
) -> None:
    """Run a UCI engine for a chess program, on standard input and output."""
    from syclone.chess.network.evaluator import Network, validate_options
    from syclone.chess.uci import UciEngine
    from syclone.devices import open_device
    from syclone.formats.lc0.reader import read_lc0_weights

    validate_options(precision, batch_size)
    # Popped on first use, so that the host copy is freed after the upload.
    pending_weights = [read_lc0_weights(net, policy_head, value_head)]

    def load_network() -> Network:
        return Network(pending_weights.pop(), open_device(device, threads), precision, batch_size)

    gc.disable()  # The search tree has no reference cycles, and scanning it would delay a move.
    sys.stdin.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    UciEngine(load_network, lambda line: print(line, flush=True)).process_commands(sys.stdin)
