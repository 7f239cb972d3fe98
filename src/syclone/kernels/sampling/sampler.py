"""Samples each sequence's next token on the device with the Gumbel-max trick, without a sort.

A token's score is its logit after biases, penalties and the grammar mask. Its key is the score over
the temperature, plus Gumbel noise, so the token with the highest key is a sample. If that token
fails a filter, so do all tokens with a lower score, and the highest key among the rest replaces it.
The result has the highest key among the tokens that pass, and so is an exact sample of them. The
order is llama.cpp's: biases, penalties, top-k, top-p, min-p, temperature.

The mass of a set of scores is the sum of `exp(score - max_score)`: their unnormalized probability.
"""

from dataclasses import dataclass

from syclone.devices import Device
from syclone.kernels.batch import BatchBuffers
from syclone.kernels.common import F32_LOWEST, LOG2_E, group_max, group_sum, is_nan
from syclone.kernels.constants import MAX_TOP_LOGPROBS, VECTOR_WIDTH
from syclone.kernels.elementwise.fusion import RowBuffer
from syclone.kernels.sampling.logits_processors import SamplerInputs
from syclone.lang import (
    Buffer,
    Launch,
    bitcast,
    exp2,
    f32,
    group_id,
    group_size,
    i32,
    inline,
    kernel,
    lane_id,
    log2,
    subgroup_count,
    subgroup_id,
    subgroup_max,
    subgroup_size,
    subgroup_sum,
    thread_id,
    u32,
)
from syclone.utils.math import ceil_div, round_up

_STAT_COUNT = 6
_MAX_SCORE, _SCORE_MASS, _MAX_LOGIT, _LOGIT_MASS, _MAX_KEY, _MAX_KEY_TOKEN = range(_STAT_COUNT)
_MAX_SCORING_THREADS = 256


@dataclass(frozen=True)
class SamplerWorkspace:
    """The output of `score_logits`. A chunk is the `chunk_size` tokens of one sub-group.

    Each row holds the scores and then the keys of all tokens, padded to whole chunks, and then the
    chunks' statistics as [_STAT_COUNT, chunk].
    """

    data: Buffer[f32]
    vocab_size: int
    chunk_size: int

    @staticmethod
    def get_row_size(device: Device, vocab_size: int) -> int:
        """The size of one row, in floats."""
        return SamplerWorkspace(
            Buffer(f32, None), vocab_size, VECTOR_WIDTH * device.tuning.subgroup
        )._row_stride

    @property
    def chunk_count(self) -> int:
        return ceil_div(self.vocab_size, self.chunk_size)

    @property
    def _row_stride(self) -> int:
        return round_up(self.chunk_count * (2 * self.chunk_size + _STAT_COUNT), VECTOR_WIDTH)

    def get_score_index(self, row: i32, token: i32) -> i32:
        return row * self._row_stride + token

    def get_key_index(self, row: i32, token: i32) -> i32:
        return self.get_score_index(row, token) + self.chunk_count * self.chunk_size

    def get_stat_index(self, row: i32, stat: int, chunk: i32) -> i32:
        return self.get_score_index(row, chunk) + self.chunk_count * (2 * self.chunk_size + stat)

    def load_score(self, row: i32, token: i32) -> f32:
        return self.data[self.get_score_index(row, token)]

    def load_stat(self, row: i32, stat: int, chunk: i32) -> f32:
        return self.data[self.get_stat_index(row, stat, chunk)]


def launch_sampler(
    device: Device,
    results: Buffer[i32],
    scratch: Buffer[f32],
    logits: RowBuffer,
    inputs: SamplerInputs,
    batch: BatchBuffers,
    row_count: int,
    top_logprobs: Buffer[i32] | None = None,
) -> list[Launch]:
    """Write a (token, logprob) pair to `results` for each row, and append the token to `batch`.

    `scratch` needs `SamplerWorkspace.get_row_size` floats per row. `top_logprobs` holds
    `MAX_TOP_LOGPROBS` pairs per row, and receives as many of the most likely tokens as the row's
    request asks for. Logprobs are those of the raw `logits`.
    """
    tuning = device.tuning
    workspace = SamplerWorkspace(scratch, logits.width, VECTOR_WIDTH * tuning.subgroup)
    thread_count = min(_MAX_SCORING_THREADS, tuning.threads)
    grid = ceil_div(logits.width, VECTOR_WIDTH * thread_count), row_count
    arguments = workspace, logits, inputs, batch
    return [
        score_logits.over(grid, thread_count)(*arguments),
        select_token.over(row_count, tuning.threads)(results, top_logprobs, *arguments),
    ]


@kernel
def score_logits(
    workspace: SamplerWorkspace, logits: RowBuffer, inputs: SamplerInputs, batch: BatchBuffers
) -> None:
    """Fill `workspace`, one vector of tokens per thread. The grid is (vocabulary blocks, rows)."""
    row, block_start = group_id(1), group_id(0) * VECTOR_WIDTH * group_size()
    index = block_start + VECTOR_WIDTH * thread_id()
    raw_logits = (
        logits.load_values(row, index) if index < logits.width else [F32_LOWEST] * VECTOR_WIDTH
    )
    # Unlike `max`, a comparison preserves NaN, so that the host can detect it.
    raw_logits = [
        F32_LOWEST if index + i >= logits.width or (x < F32_LOWEST and not is_nan(x)) else x
        for i, x in enumerate(raw_logits)
    ]
    scores = inputs.process_logits(raw_logits, row, block_start, logits.width, batch)
    keys, temperature = scores, inputs.load_field(row, "temperature")
    if temperature > 0:
        seed, stream = [u32(inputs.load_integer(row, name)) for name in ("seed", "stream")]
        noise = [
            _compute_gumbel_noise(_hash_u32(_hash_u32(u32(index + i) ^ seed) + stream))
            for i in range(VECTOR_WIDTH)
        ]
        keys = [
            max(x * (LOG2_E / temperature) + g, F32_LOWEST)
            for x, g in zip(scores, noise, strict=True)
        ]
        keys = [key if x > F32_LOWEST else F32_LOWEST for key, x in zip(keys, scores, strict=True)]

    max_key = subgroup_max(max(keys))
    token = -subgroup_max(
        max([-(index + i) if key == max_key else -(2**30) for i, key in enumerate(keys)])
    )
    stats = [*_reduce_max_and_mass(scores), *_reduce_max_and_mass(raw_logits), max_key, f32(token)]
    chunk = index // workspace.chunk_size
    if chunk < workspace.chunk_count:
        workspace.data.store(workspace.get_score_index(row, index), scores)
        workspace.data.store(workspace.get_key_index(row, index), keys)
        if lane_id() == 0:
            for stat, value in enumerate(stats):
                workspace.data[workspace.get_stat_index(row, stat, chunk)] = value


def _hash_u32(x: u32) -> u32:
    """A bijective hash in which each input bit flips half of the output bits."""
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


def _compute_gumbel_noise(random_bits: u32) -> f32:
    """Gumbel noise in base 2, up to an additive constant."""
    return -log2(-log2((f32(random_bits >> 9) + 0.5) * 2.0**-23))


def _compute_mass(score: f32, max_score: f32) -> f32:
    return exp2((score - max_score) * LOG2_E)


@inline
def _reduce_max_and_mass(values: list[f32]) -> tuple[f32, f32]:
    """The maximum and the mass of `values` over the sub-group."""
    maximum = subgroup_max(max(values))
    return maximum, subgroup_sum(sum([_compute_mass(x, maximum) for x in values]))


@kernel
def select_token(
    results: Buffer[i32],
    top_logprobs: Buffer[i32] | None,
    workspace: SamplerWorkspace,
    logits: RowBuffer,
    inputs: SamplerInputs,
    batch: BatchBuffers,
) -> None:
    """Apply top-k, top-p and min-p by rejection, and store the results. The grid is (rows,)."""
    row = group_id()
    max_score, mass, max_logit, logit_mass, token = _merge_chunk_stats(workspace, row)
    # The top-scoring token passes every filter, and most draws from a trained model yield it.
    if inputs.load_field(row, "temperature") > 0 and workspace.load_score(row, token) < max_score:
        k = inputs.load_integer(row, "top_k")
        if inputs.load_integer(row, "masked") != 0:
            # Disable top-k if the mask leaves at most `k` tokens, as its bisection would be slow.
            k = k * i32(_count_scores_above(workspace, row, f32(F32_LOWEST), max_score)[0] > k)
        threshold, mass = _find_top_k_threshold(workspace, row, k, max_score, mass)
        threshold = max(threshold, max_score + log2(inputs.load_field(row, "min_p")) * (1 / LOG2_E))
        # The top-scoring token must stay above the threshold.
        threshold = min(threshold, max_score - max(abs(max_score) * 2e-7, 1e-30))
        top_p, rejected = inputs.load_field(row, "top_p"), threshold < max_score
        while rejected:
            score = workspace.load_score(row, token)
            rejected = score <= threshold
            if not rejected and score < max_score and top_p < 1:
                rejected = _count_scores_above(workspace, row, score, max_score)[1] >= top_p * mass
            if rejected:
                threshold = max(threshold, score)
                token = _sample_above(workspace, row, threshold)

    sequence_offset, position = (
        inputs.load_integer(row, "sequence_offset"),
        inputs.load_integer(row, "position"),
    )
    log_mass = log2(logit_mass) * (1 / LOG2_E)  # The log-sum-exp is `max_logit + log_mass`.
    if thread_id() == 0 and position >= 0:
        logprob = logits.load_values(row, token, 1)[0] - max_logit - log_mass
        results.store(2 * row, [token, bitcast(logprob, i32)])
        batch.tokens[sequence_offset + position + 1] = token
    if top_logprobs is not None:
        logit, token = f32(-F32_LOWEST), i32(-1)
        for rank in range(inputs.load_integer(row, "top_logprobs")):
            logit, token = _find_next_top_logit(workspace, logits, row, logit, token)
            if thread_id() == 0:
                logprob = logit - max_logit - log_mass
                top_logprobs.store(
                    2 * (row * MAX_TOP_LOGPROBS + rank), [token, bitcast(logprob, i32)]
                )


@inline
def _find_next_top_logit(
    workspace: SamplerWorkspace,
    logits: RowBuffer,
    row: i32,
    previous_logit: f32,
    previous_token: i32,
) -> tuple[f32, i32]:
    """The `(logit, token)` that follows the previous one in a stable descending sort."""
    max_logit, token = f32(F32_LOWEST), i32(0)
    for chunk in range(subgroup_id(), workspace.chunk_count, subgroup_count()):
        start = _get_lane_start(chunk)
        if workspace.load_stat(row, _MAX_LOGIT, chunk) > max_logit and start < logits.width:
            for i, x in enumerate(logits.load_values(row, start)):
                is_later = x < previous_logit or (
                    x == previous_logit and start + i > previous_token
                )
                if is_later and x > max_logit and start + i < logits.width:
                    max_logit, token = x, start + i
    return group_max(max_logit)[0], _reduce_argmax(workspace, max_logit, token)


@inline
def _merge_chunk_stats(workspace: SamplerWorkspace, row: i32) -> tuple[f32, f32, f32, f32, i32]:
    """`(max_score, score_mass, max_logit, logit_mass, token with the highest key)` of a row."""
    maxima, masses, max_key, token = [f32(F32_LOWEST)] * 2, [f32(0)] * 2, f32(F32_LOWEST), i32(0)
    for chunk in range(thread_id(), workspace.chunk_count, group_size()):
        stats = [workspace.load_stat(row, stat, chunk) for stat in range(_STAT_COUNT)]
        for i, (chunk_max, chunk_mass) in enumerate(
            [(stats[_MAX_SCORE], stats[_SCORE_MASS]), (stats[_MAX_LOGIT], stats[_LOGIT_MASS])]
        ):
            new_max = max(maxima[i], chunk_max)
            maxima[i], masses[i] = (
                new_max,
                masses[i] * _compute_mass(maxima[i], new_max)
                + chunk_mass * _compute_mass(chunk_max, new_max),
            )
        if stats[_MAX_KEY] > max_key:
            max_key, token = stats[_MAX_KEY], i32(stats[_MAX_KEY_TOKEN])
    row_maxima = group_max(*maxima)
    score_mass, logit_mass = group_sum(
        *[
            mass * _compute_mass(thread_max, row_max)
            for mass, thread_max, row_max in zip(masses, maxima, row_maxima, strict=True)
        ]
    )
    max_score, max_logit = row_maxima
    return max_score, score_mass, max_logit, logit_mass, _reduce_argmax(workspace, max_key, token)


@inline
def _reduce_argmax(workspace: SamplerWorkspace, key: f32, token: i32) -> i32:
    """The `token` with the highest `key` in the work-group. Ties go to the lowest token."""
    last_token = workspace.vocab_size - 1
    (negated,) = group_max(-(min(token, last_token) if key == group_max(key)[0] else last_token))
    return -i32(negated)


@inline
def _find_top_k_threshold(
    workspace: SamplerWorkspace, row: i32, k: i32, max_score: f32, mass: f32
) -> tuple[f32, f32]:
    """Bisect for a threshold that only the top `k` scores and their ties exceed.

    Returns the threshold and the mass above it. If `k` is 0, that is the total `mass`.
    """
    low, high, max_step = f32(F32_LOWEST), max_score, max(2.0, abs(max_score) * 1e-6)
    searching = 0 < k < workspace.vocab_size
    while searching:
        middle = max(0.5 * low + 0.5 * high, high - max_step)
        count, mass_above = _count_scores_above(workspace, row, middle, max_score)
        searching = count != k and low < middle < high
        max_step *= 2
        if count >= k:
            low, mass = middle, mass_above
        else:
            high = middle
    return low, mass


@inline
def _count_scores_above(
    workspace: SamplerWorkspace, row: i32, threshold: f32, max_score: f32
) -> tuple[i32, f32]:
    """The number of scores above `threshold`, and their mass."""
    count, mass = i32(0), f32(0)
    for chunk in range(subgroup_id(), workspace.chunk_count, subgroup_count()):
        if workspace.load_stat(row, _MAX_SCORE, chunk) > threshold:
            for score in workspace.data.load(
                workspace.get_score_index(row, _get_lane_start(chunk)), VECTOR_WIDTH
            ):
                if score > threshold:
                    count, mass = count + 1, mass + _compute_mass(score, max_score)
    count, mass = group_sum(count, mass)
    return count, mass


@inline
def _sample_above(workspace: SamplerWorkspace, row: i32, threshold: f32) -> i32:
    """The token with the highest key among those whose score is above `threshold`."""
    max_key, token = f32(-float("inf")), i32(0)
    for chunk in range(subgroup_id(), workspace.chunk_count, subgroup_count()):
        if workspace.load_stat(row, _MAX_SCORE, chunk) > threshold:
            start = _get_lane_start(chunk)
            scores = workspace.data.load(workspace.get_score_index(row, start), VECTOR_WIDTH)
            for i, key in enumerate(
                workspace.data.load(workspace.get_key_index(row, start), VECTOR_WIDTH)
            ):
                if scores[i] > threshold and key > max_key:
                    max_key, token = key, start + i
    return _reduce_argmax(workspace, max_key, token)


def _get_lane_start(chunk: i32) -> i32:
    """The first token of this lane's vector in `chunk`."""
    return (chunk * subgroup_size() + lane_id()) * VECTOR_WIDTH
