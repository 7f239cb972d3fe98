"""Importing this module adds tests/ to `sys.path`, so that a benchmark can import `support`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
