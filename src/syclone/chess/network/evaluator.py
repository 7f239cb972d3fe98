"""The public `Network`, which evaluates positions in batches."""

import os
import threading
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, batched, pairwise
from typing import Self

import chess
import numpy as np

from syclone.chess.board.parsing import validate_board
from syclone.chess.board.position import Position, PositionFactory
from syclone.chess.network.io_kernels import POSITION_RECORD_WORDS, VALUE_OUTPUT_COUNT
from syclone.chess.network.model import Lc0Model
from syclone.devices import Device, open_device
from syclone.errors import InputError, ModelError
from syclone.formats.lc0.layers import Lc0Weights
from syclone.formats.lc0.net_file import FloatArray
from syclone.formats.lc0.reader import read_lc0_weights
from syclone.utils.math import next_power_of_two

PRECISIONS = ("fp32", "fp16")
MAX_BATCH_SIZE = 1024


@dataclass(frozen=True)
class Evaluation:
    """A network's output for one position, from the perspective of the side to move."""

    q: float
    """The win probability minus the loss probability."""
    draw: float
    """The draw probability."""
    moves_left: float
    """In plies. It is 0 for a network without a moves-left head."""
    policy: dict[chess.Move, float]

    @property
    def wdl(self) -> tuple[float, float, float]:
        return compute_wdl(self.q, self.draw)


def compute_wdl(q: float, draw: float) -> tuple[float, float, float]:
    """Return the win, draw and loss probabilities."""
    return max(0, (1 - draw + q) / 2), draw, max(0, (1 - draw - q) / 2)


@dataclass(frozen=True)
class BatchOutput:
    values: FloatArray
    """[positions, 3]: Q, the draw probability, and the remaining plies."""
    logits: FloatArray
    """The logits of the legal moves of all positions, concatenated."""
    offsets: list[int]
    """[positions + 1]: position i owns `logits[offsets[i] : offsets[i + 1]]`."""

    def compute_priors(self, temperature: float = 1) -> FloatArray:
        """Return the softmax of each position's logits, in the layout of `logits`."""
        counts = np.diff(self.offsets)
        starts, counts = np.array(self.offsets[:-1])[counts > 0], counts[counts > 0]
        maxima = np.maximum.reduceat(self.logits, starts).repeat(counts)
        weights = np.exp((self.logits - maxima) / temperature)
        priors: FloatArray = weights / np.add.reduceat(weights, starts).repeat(counts)
        return priors


class Network:
    """A loaded lc0 network. It is thread-safe. `batch_size` is the maximum positions per batch."""

    def __init__(
        self, weights: Lc0Weights, device: Device, precision: str = "fp32", batch_size: int = 256
    ) -> None:
        validate_options(precision, batch_size)
        self.device, self.precision, self.batch_size = device.info, precision, batch_size
        self.input_format = weights.input_format
        self._model: Lc0Model | None = Lc0Model(weights, device, precision == "fp16", batch_size)
        self._lock = threading.Lock()

    def evaluate(self, positions: Iterable[chess.Board]) -> list[Evaluation]:
        """Evaluate any number of boards. A board's move stack is its history."""
        if isinstance(positions, chess.Board):
            raise InputError("evaluate takes a list of boards")
        factory, boards = PositionFactory(self.input_format), list(positions)
        for board in boards:
            validate_board(board)
        pending = []
        for batch_boards in batched(boards, self.batch_size):
            batch = [factory.encode_board(board) for board in batch_boards]
            pending.append((batch, batch_boards, self.submit_batch(batch)))
        evaluations = []
        for batch, batch_boards, wait_for_output in pending:
            output = wait_for_output()
            priors, values = output.compute_priors().tolist(), output.values.tolist()
            for i, (start, stop) in enumerate(pairwise(output.offsets)):
                position, chess960 = batch[i], batch_boards[i].chess960
                moves = [position.decode_move(code, chess960) for code in position.move_codes]
                q, draw, moves_left = values[i]
                policy = dict(zip(moves, priors[start:stop], strict=True))
                evaluations.append(Evaluation(q, draw, moves_left, policy))
        return evaluations

    def submit_batch(self, positions: Sequence[Position]) -> Callable[[], BatchOutput]:
        """Enqueue `positions`, whose `move_codes` are set. Return a function that awaits them."""
        count, bucket_size = len(positions), self.get_bucket_size(len(positions))
        move_codes = [position.move_codes for position in positions]
        offsets = [0, *accumulate(map(len, move_codes))]
        records = [position.record for position in positions]
        padding = bytes(4 * POSITION_RECORD_WORDS * (bucket_size - count))
        padded_offsets = array("I", offsets + offsets[-1:] * (bucket_size - count))
        packed = b"".join([*records, padding, padded_offsets, *move_codes])
        logits_start = bucket_size * VALUE_OUTPUT_COUNT
        with self._lock:
            model = self._get_model()
            launch_graph = model.get_recorded_graph(bucket_size)
            model.device.upload_async(model.request, np.frombuffer(packed, np.uint32))
            launch_graph()
            read_results = model.device.download_async(
                model.results.slice(0, logits_start + offsets[-1])
            )

        def wait_for_output() -> BatchOutput:
            results = read_results()
            values, logits = results[: count * VALUE_OUTPUT_COUNT], results[logits_start:]
            if not (np.isfinite(values).all() and np.isfinite(logits).all()):
                hint = "; use fp32" if self.precision == "fp16" else ""
                raise ModelError(f"the network overflows {self.precision}{hint}")
            return BatchOutput(values.reshape(count, VALUE_OUTPUT_COUNT), logits, offsets)

        return wait_for_output

    def get_bucket_size(self, position_count: int) -> int:
        """Return the batch size that `position_count` is padded to: 1, 2, 3, 4, 6, 8, 12, ..."""
        if not 1 <= position_count <= self.batch_size:
            raise InputError(
                f"a batch must have 1 to {self.batch_size} positions, not {position_count}"
            )
        size = next_power_of_two(position_count)
        return min(self.batch_size, size * 3 // 4 if position_count <= size * 3 // 4 else size)

    def warm_up(self) -> None:
        """Compile and record the graphs of all bucket sizes now, instead of at first use."""
        with self._lock:
            for size in {self.get_bucket_size(count + 1) for count in range(self.batch_size)}:
                self._get_model().get_recorded_graph(size)

    def close(self) -> None:
        """Free the device memory."""
        with self._lock:
            if self._model:
                self._model.device.wait_until_idle()
            self._model = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get_model(self) -> Lc0Model:
        if self._model is None:
            raise InputError("the network is closed")
        return self._model


def validate_options(precision: str, batch_size: int) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"precision must be {' or '.join(PRECISIONS)}, not {precision!r}")
    if not (isinstance(batch_size, int) and 1 <= batch_size <= MAX_BATCH_SIZE):
        raise InputError(f"batch_size must be from 1 to {MAX_BATCH_SIZE}, not {batch_size!r}")


def load(
    path: str | os.PathLike[str],
    device: str | None = None,
    precision: str = "fp32",
    *,
    batch_size: int = 256,
    threads: int | None = None,
    policy_head: str = "vanilla",
    value_head: str = "winner",
) -> Network:
    """Load a `.pb.gz` or `.pb` network. `threads` applies to the CPU backend."""
    validate_options(precision, batch_size)
    weights = read_lc0_weights(path, policy_head, value_head)
    return Network(weights, open_device(device, threads), precision, batch_size)
