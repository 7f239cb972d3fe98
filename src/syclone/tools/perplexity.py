"""Perplexity, computed as llama-perplexity does so that the results are comparable."""

import math
from collections.abc import Iterator

import numpy as np

from syclone.api.model import Model


def compute_running_perplexity(model: Model, tokens: list[int]) -> Iterator[tuple[float, float]]:
    """Yield the cumulative (perplexity, standard error) after each chunk of `ctx_size` tokens.

    Each chunk starts with an empty cache, and BOS replaces its first token if the tokenizer adds
    BOS. Only its second half is scored, so that every prediction has some context.
    """
    chunk_size, first = model.ctx_size, model.ctx_size // 2
    count, loss_sum, squared_loss_sum = 0, 0.0, 0.0
    for start in range(0, len(tokens) - chunk_size + 1, chunk_size):
        chunk = tokens[start : start + chunk_size]
        if model.tokenizer.adds_bos and model.tokenizer.bos_id is not None:
            chunk[0] = model.tokenizer.bos_id
        for row, target in zip(model.logits(chunk, first=first), chunk[first + 1 :], strict=False):
            row -= row.max()
            loss = math.log(np.exp(row).sum(dtype=np.float64)) - float(row[target])
            count += 1
            loss_sum += loss
            squared_loss_sum += loss**2
        mean = loss_sum / count
        standard_error = math.sqrt(max(0.0, squared_loss_sum / count - mean**2) / max(1, count - 1))
        yield math.exp(mean), standard_error * math.exp(mean)
