"""The compilation target of a kernel."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """A source dialect, an architecture, a sub-group size in lanes, and the enabled features.

    `native` holds feature names, which are shown to users. An intrinsic whose feature is not listed
    uses its portable definition.
    """

    dialect: str
    arch: str
    subgroup: int
    native: tuple[str, ...] = ()
