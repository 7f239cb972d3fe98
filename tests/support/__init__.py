"""Model generators, references and helpers that tests and benchmarks share."""
