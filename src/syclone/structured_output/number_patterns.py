"""Regular expressions for the JSON numbers in an interval, with a bounded number of digits."""

import math
from fractions import Fraction

type Bound = Fraction | None
"""An inclusive bound. None is unbounded."""

DEFAULT_DIGITS = 20
"""The maximum on each side of the decimal point. It covers uint64, and float64's precision."""
MAX_DIGITS = 40
"""The maximum where a bound of the schema has more than `DEFAULT_DIGITS` digits."""
_MIN_EXPONENT, _MAX_EXPONENT = -324, 307


def build_number_pattern(minimum: Bound, maximum: Bound, is_integer: bool) -> str | None:
    """Return a pattern for the numbers from `minimum` to `maximum`, or None if there are none."""
    negated = [None if bound is None else -bound for bound in (maximum, minimum)]
    patterns = []
    for sign, (low, high) in (("", (minimum, maximum)), ("-", negated)):
        low = max(low or Fraction(0), Fraction(1 if sign and is_integer else 0))
        if high is None or (low <= high and (high or not sign)):
            options = _match_positional(low, high, is_integer)
            options += [] if is_integer else _match_scientific(low, high)
            patterns += [sign + option for option in options]
    return "|".join(patterns) or None


def _match_positional(low: Fraction, high: Bound, is_integer: bool) -> list[str]:
    if high is None:
        high = Fraction(max(10**DEFAULT_DIGITS - 1, low * 10))
    high = min(high, Fraction(10**MAX_DIGITS - 1))
    scale = 0 if is_integer else DEFAULT_DIGITS if high >= Fraction(1, 10**4) else MAX_DIGITS
    first, last = math.ceil(low * 10**scale), math.floor(high * 10**scale)
    if first > last:
        return []
    if is_integer:
        return [_match_integers(first, last)]
    first_whole, first_fraction = divmod(first, 10**scale)
    last_whole, last_fraction = divmod(last, 10**scale)
    max_fraction = 10**scale - 1
    intervals = [(first_whole, last_whole, first_fraction, last_fraction)]
    if first_whole < last_whole:
        intervals = [
            (first_whole, first_whole, first_fraction, max_fraction),
            (first_whole + 1, last_whole - 1, 0, max_fraction),
            (last_whole, last_whole, 0, last_fraction),
        ]
    return [
        _match_integers(start, end)
        + rf"(\.{_match_digits(f'{lower:0{scale}}', f'{upper:0{scale}}', True)})"
        + "?" * (lower == 0)
        for start, end, lower, upper in intervals
        if start <= end
    ]


def _match_scientific(low: Fraction, high: Bound) -> list[str]:
    """Match the exponents for which every mantissa is within the bounds."""
    first = max(math.ceil(_compute_log10(low)), _MIN_EXPONENT) if low else _MIN_EXPONENT
    if low > Fraction(10) ** first:  # The logarithm is rounded.
        first += 1
    if high == 0:
        return []
    last = _MAX_EXPONENT if high is None else min(int(_compute_log10(high) // 1) - 1, _MAX_EXPONENT)
    if high is not None and high < Fraction(10) ** (last + 1):
        last -= 1
    return [
        rf"[1-9](\.[0-9]{{1,{DEFAULT_DIGITS}}})?[eE]{sign}0?{_match_integers(start, end)}"
        for sign, start, end in ((r"\+?", max(first, 0), last), ("-", max(-last, 1), -first))
        if start <= end
    ]


def _compute_log10(value: Fraction) -> float:
    return math.log10(value.numerator) - math.log10(value.denominator)


def _match_integers(first: int, last: int) -> str:
    """Match the integers from `first` to `last`, both non-negative, without leading zeros."""
    low, high = str(first), str(last)
    if len(low) == len(high):
        return _match_digits(low, high, False)
    options = [
        _match_digits(low, "9" * len(low), False),
        _match_digits("1".ljust(len(high), "0"), high, False),
    ]
    if len(high) - len(low) > 1:
        options.append(f"[1-9][0-9]{{{len(low)},{len(high) - 2}}}")
    return f"({'|'.join(options)})"


def _match_digits(low: str, high: str, is_fraction: bool) -> str:
    """Match digit strings between two of equal length. A fraction may omit trailing zeros."""
    if not low.strip("0") and not high.strip("9"):
        return f"[0-9]{{{1 if is_fraction else len(low)},{len(low)}}}"
    first, last, length = int(low[0]), int(high[0]), len(low) - 1
    if not length:
        return f"[{first}-{last}]"
    intervals = [(first, last, low[1:], high[1:])]
    if first < last:
        intervals = [
            (first, first, low[1:], "9" * length),
            (first + 1, last - 1, "0" * length, "9" * length),
            (last, last, "0" * length, high[1:]),
        ]
    options = (
        f"[{start}-{end}]({_match_digits(lower, upper, is_fraction)})"
        + "?" * (is_fraction and not lower.strip("0"))
        for start, end, lower, upper in intervals
        if start <= end
    )
    return f"({'|'.join(options)})"
