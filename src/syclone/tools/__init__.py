"""Tools for benchmarking, evaluating, inspecting and tuning models."""
