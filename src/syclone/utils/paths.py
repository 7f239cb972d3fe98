"""The cache directory, for disposable files such as converted models and compiled kernels."""

import os
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    """Return `SYCLONE_CACHE`, or else the user's cache directory. It may not exist."""
    configured = os.path.expanduser(os.environ.get("SYCLONE_CACHE", ""))
    return Path(configured or platformdirs.user_cache_dir("syclone", False))
