"""Leela Chess Zero networks: evaluation, search and a UCI engine."""

from syclone.chess.network.evaluator import Evaluation, Network, load

__all__ = ["Evaluation", "Network", "load"]
