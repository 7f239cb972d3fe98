"""Run Python on Intel's real GPU driver in its null-hardware mode, where no kernel executes.

`.ci/intel-driver install build/intel` installs the driver.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
INTEL_DRIVER = ROOT / "build" / "intel"


def run_on_null_gpu(target, *arguments, **environment):
    """Run the interpreter with `arguments` on a GPU such as "bmg-g21", and return its output."""
    if sys.platform != "linux" or not (INTEL_DRIVER.exists() and importlib.util.find_spec("dpctl")):
        assert "intel-driver" not in os.environ.get("SYCLONE_TEST_REQUIRE", "").split(",")
        pytest.skip("needs the sycl extra and `.ci/intel-driver install build/intel`, on Linux")
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # For the `support` package.
    process = subprocess.run(
        [ROOT / ".ci/intel-driver", "python", INTEL_DRIVER, target, sys.prefix, *arguments],
        env=os.environ | environment,
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout
