"""Validation of user-supplied arguments."""

import math
import numbers

from syclone.errors import InputError


def check_number(
    name: str, value: object, minimum: float, maximum: float = math.inf, *, integer: bool = False
) -> None:
    """Raise `InputError` unless `value` is a number in [`minimum`, `maximum`].

    `name` identifies the argument in the message. Booleans and NaN are rejected.
    """
    expected_type = numbers.Integral if integer else numbers.Real
    if not isinstance(value, expected_type) or isinstance(value, bool):
        raise InputError(f"{name} must be {'an integer' if integer else 'a number'}, not {value!r}")
    if not minimum <= value <= maximum:  # type: ignore[operator]
        lower, upper = f"{minimum:,.10g}", f"{maximum:,.10g}"
        bounds = f"at least {lower}" if maximum == math.inf else f"from {lower} to {upper}"
        raise InputError(f"{name} must be {bounds}, not {value}")
