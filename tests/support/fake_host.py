"""Runs syclone in a subprocess, on a host with fake GPUs and injected driver faults."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from syclone.utils.paths import get_cache_directory

INJECTED = Path(__file__).parent / "injected"
OPEN_DEVICE_SCRIPT = """
import sys
from syclone.devices import open_device
print(open_device(*sys.argv[1:]).info.id)
"""
DISCRETE = {"kind": "discrete"}


class FakeHost:
    """Hosts share the usual cache. Only the fake backend's probe results are per host."""

    def __init__(self, directory, **config):
        self.directory = directory
        if "gpus" in config:
            config.setdefault("vendors", ["Acme"])
        self.driver_file, self.fix_marker = directory / "driver", directory / "fixed"
        self.driver_file.touch()
        self.env = {k: v for k, v in os.environ.items() if k != "SYCLONE_DEVICE"} | {
            "FAKE_HOST": json.dumps(config),
            "DRIVER_FILE": str(self.driver_file),
            "FIX_MARKER": str(self.fix_marker),
            "SYCLONE_CACHE": str(get_cache_directory()),
            "PYTHONPATH": os.pathsep.join([str(INJECTED), *sys.path]),
        }

    def start_python(self, *arguments, **env):
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=self.env | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )

    def run_python(self, *arguments, **env):
        return wait_for_process(self.start_python(*arguments, **env))

    def run_script(self, source, *arguments, **env):
        """Run `source` as a script without a main guard."""
        (self.directory / "script.py").write_text(source)
        return self.run_python(self.directory / "script.py", *arguments, **env)

    def run_open_device(self, *name, **env):
        return self.run_script(OPEN_DEVICE_SCRIPT, *name, **env)

    def run_cli(self, *arguments, **env):
        return self.run_python("-m", "syclone", *arguments, **env)


def wait_for_process(process):
    out, err = process.communicate()
    err = err.replace("driver output", "")
    err = re.sub(r"(?m)^probing .*\n", "", err)  # Progress lines depend on the machine's load.
    return subprocess.CompletedProcess(process.args, process.returncode, out.strip(), err.strip())
