"""The online softmax of FlashAttention, which all attention kernels share.

For each query, a kernel keeps `row_max`, the largest score so far, and `row_sum`, the sum of
`exp(score - row_max)`. Its output accumulators are relative to `row_max` too.
"""

from syclone.lang import exp2, f32, inline


@inline
def update_online_softmax(
    row_max: f32,
    row_sum: f32,
    scores: list[f32],
    block_max: f32,
    log2_base: float = 1.0,
    sequential_sum: bool = False,
) -> tuple[f32, f32, f32, list[f32]]:
    """Add one block of scores. Returns `(row_max, row_sum, rescale, probabilities)`.

    The caller multiplies its accumulators by `rescale`, then adds the values weighted by the
    unnormalized `probabilities`.

    `scores` are this lane's, and `block_max` is their maximum over all lanes that share the query.
    `row_sum` stays a per-lane partial sum. `log2_base` is 1 for scores that are exponents of 2, and
    `LOG2_E` for exponents of e. `sequential_sum` selects the summation order: each probability is
    added to `row_sum` in turn, instead of their sum at once.
    """
    new_max = max(row_max, block_max)
    rescale = exp2((row_max - new_max) * log2_base)
    probabilities = [exp2((score - new_max) * log2_base) for score in scores]
    if sequential_sum:
        return new_max, sum(probabilities, row_sum * rescale), rescale, probabilities
    return new_max, row_sum * rescale + sum(probabilities), rescale, probabilities
