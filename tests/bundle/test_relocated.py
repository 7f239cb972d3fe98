"""A relocated bundle, run as an application would run it."""

import http.client
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.scripted_model import create_user_messages, write_scripted_model

from syclone.bundle import interpreter
from syclone.devices.oneapi.loader import IS_WINDOWS
from syclone.utils.wheels import find_wheel_file

pytestmark = [
    pytest.mark.xdist_group("bundle"),
    pytest.mark.skipif(not find_wheel_file("dpctl", "METADATA"), reason="needs the sycl extra"),
]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """A bundle with the SYCL CPU device, renamed after its creation."""
    directory = tmp_path_factory.mktemp("bundle")
    command = [sys.executable, "-m", "syclone", "bundle", directory / "out", "--layers", "sycl:cpu"]
    # The bundle must contain its bytecode even if this variable redirects the cache.
    environment = os.environ | {"PYTHONPYCACHEPREFIX": sys.pycache_prefix or str(directory / "pyc")}
    table = subprocess.check_output(command, env=environment, text=True)
    megabytes = {backend: int(size) for backend, size, _ in map(str.split, table.splitlines())}
    assert megabytes["sycl"] <= (150 if IS_WINDOWS else 200)
    yield (directory / "out").rename(directory / "My Абв 田中 & (x86)")
    if "WINEPREFIX" not in os.environ:  # .ci/wine deletes it much faster.
        shutil.rmtree(directory, ignore_errors=True)


def start_launcher(bundle, *arguments, **environment):
    """Add to `environment` only a temporary cache, and the variables that Windows needs."""
    environment |= {name: os.environ[name] for name in ["SYSTEMROOT"] * IS_WINDOWS}
    environment |= {name: value for name, value in os.environ.items() if name.startswith("WINE")}
    environment |= {"SYCLONE_CACHE": str(bundle.parent / "cache")}
    command = [bundle / ("syclone" + ".exe" * IS_WINDOWS), *arguments]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, env=environment, cwd=bundle.parent, encoding="utf-8", **pipes)


def test_devices_pass_probe(bundle):
    stdout, stderr = start_launcher(bundle, "devices", "--json").communicate()
    assert stdout, stderr
    reports = {report["id"]: report for report in json.loads(stdout)}
    assert reports["cpu"]["usable"], reports["cpu"]
    report = reports.get("sycl:cpu") or reports["sycl"]
    actual = (report["usable"], report["matmul"], report["failed_paths"])
    assert actual == (True, "onednn", {}), stdout
    assert reports["vulkan"]["reason"] == "wgpu is missing"


def test_server_loads_no_file_of_original_python(bundle):
    model_path = write_scripted_model(bundle.parent / "Модель 田中.gguf")
    server = start_launcher(
        bundle, "serve", model_path, "--port", "0", "--device", "cpu", "--parallel", "1"
    )
    processes = [psutil.Process(server.pid)]
    try:
        log = ""
        while "listening on" not in log:
            line = server.stderr.readline()
            assert line, log
            log += line
        processes += processes[0].children(recursive=True)
        connection = http.client.HTTPConnection("127.0.0.1", int(log.rpartition(":")[2]))
        body = json.dumps({"messages": create_user_messages("!bytes"), "temperature": 0})
        connection.request("POST", "/v1/chat/completions", body)
        assert json.load(connection.getresponse())["choices"][0]["message"]["content"] == "🦙中文"
        if not IS_WINDOWS:
            mappings = processes[0].memory_maps()
            files = [Path(mapping.path) for mapping in mappings if "python" in mapping.path]
            assert files and all(file.is_relative_to(bundle) for file in files)
        connection.request("DELETE", "/processmanager/destroy")
        assert server.wait(60) == 0
    finally:
        for process in filter(psutil.Process.is_running, processes):
            process.kill()


def test_arguments_are_not_expanded_and_pythonhome_is_ignored(bundle):
    text = 'a"b"&echo|%SYSTEMROOT%$HOME^田中'
    process = start_launcher(bundle, "bundle", "new", "--layers", text, PYTHONHOME="none")
    assert process.communicate()[1].startswith(f"error: unknown backend '{text}':")
    assert process.returncode == 1


def test_packages_have_licenses_and_no_build_paths(bundle):
    site = bundle / "python" / interpreter.get_site_packages_path()
    assert len(list((bundle / "licenses").glob("*/METADATA"))) == len(list(site.glob("*-info")))
    for name in ("python", "numpy", "llvmlite", "dpctl", "onednn", "intel-sycl-rt", "tbb"):
        assert any("LICENSE" in file.name for file in (bundle / "licenses" / name).rglob("*")), name
    assert not [*site.glob("*/direct_url.json"), *site.glob("*.pth"), *site.glob("pytest*")]
    (bytecode,) = site.glob("syclone/__pycache__/errors.*.pyc")
    assert os.fsencode(bundle.parent) not in bytecode.read_bytes()
    if IS_WINDOWS:
        assert (bundle / "python" / "msvcp140.dll").exists()
