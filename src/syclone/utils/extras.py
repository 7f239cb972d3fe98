"""Installation hints for the optional dependency groups (extras) in pyproject.toml."""

import sys

MAX_PYTHON_VERSIONS = {"sycl": (3, 14), "mkl": (3, 14), "ray": (3, 14)}
"""The newest Python with wheels for each extra. Environment markers empty it on later versions."""


def is_extra_supported(extra: str) -> bool:
    """Return whether the packages of `extra` have wheels for the running Python version."""
    return extra not in MAX_PYTHON_VERSIONS or sys.version_info[:2] <= MAX_PYTHON_VERSIONS[extra]


def get_install_hint(extra: str) -> str:
    """Return a one-line remedy for a missing `extra`, or for a core dependency if `extra` is ""."""
    command = f'pip install "syclone[{extra}]"' if extra else 'pip install "syclone"'
    if is_extra_supported(extra):
        return command
    required, running = (
        f"{version[0]}.{version[1]}" for version in (MAX_PYTHON_VERSIONS[extra], sys.version_info)
    )
    return (
        f"the {extra} extra has no wheels for Python {running}: use Python {required} and {command}"
    )
