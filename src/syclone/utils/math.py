"""Integer rounding, for host code and for run-time values in kernels."""


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + (divisor - 1)) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_two(minimum: int) -> int:
    """Return the smallest power of two that is at least `minimum`."""
    return 1 << (minimum - 1).bit_length()
