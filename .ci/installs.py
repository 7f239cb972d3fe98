"""Install syclone as users do, outside the checkout, and run a model. Requires `pip install uv`."""

import argparse
import contextlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = ["none", *PROJECT["optional-dependencies"]]
PYTHONS = ["3.12", "3.13", "3.14", "3.15"]
SOURCES = ["wheel", "git"]
PLATFORMS = [
    "x86_64-pc-windows-msvc",
    "aarch64-apple-darwin",
    "aarch64-manylinux_2_34",
    "x86_64-manylinux_2_34",
]
BACKEND_BY_EXTRA = {"sycl": "sycl", "mkl": "sycl", "cuda": "cuda", "hip": "hip", "vulkan": "vulkan"}
MODULE_BY_BACKEND = {"sycl": "dpctl", "cuda": "cuda", "hip": "rocm", "vulkan": "wgpu"}
UV = [sys.executable, "-m", "uv", "--quiet"]
SCRIPTS = "Scripts" if sys.platform == "win32" else "bin"
WRITE_MODEL = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from support.scripted_model import write_scripted_model; write_scripted_model('model.gguf')"
)
ASSERT_TYPED = "import importlib.resources as r; assert (r.files('syclone') / 'py.typed').is_file()"
RUN_ARGUMENTS = ["run", "model.gguf", "!hello", "--temperature", "0"]
EXPECTED_OUTPUT = "Hello there, world!\n"


def run_command(*command, check=True):
    result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if check and result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result


def evaluate_expression(venv, expression):
    """Return the printed value of `expression` in the interpreter of `venv`."""
    program = f"import importlib.util, sys; print({expression})"
    return run_command(venv / SCRIPTS / "python", "-c", program).stdout.strip()


def has_module(venv, module):
    return evaluate_expression(venv, f"importlib.util.find_spec({module!r})") != "None"


def check_resolution(pythons):
    """Check that each extra resolves to wheels, or is excluded by a marker, on every platform."""
    for platform, python in itertools.product(PLATFORMS, pythons):
        target = ["--python-platform", platform, "--python-version", python]
        options = ["--all-extras", "--only-binary", ":all:", *target]
        run_command(*UV, "pip", "compile", ROOT / "pyproject.toml", *options)
        print(f"{platform}, Python {python}: all extras resolve", flush=True)


def create_environment(venv, python, requirement, use_pip):
    seed = ["--seed"] if use_pip else []
    run_command(*UV, "venv", "--clear", "--no-project", "--python", python, *seed, venv)
    if use_pip:
        run_command(venv / SCRIPTS / "python", "-m", "pip", "install", requirement)
    else:
        run_command(*UV, "pip", "install", "--python", venv, requirement)


def check_installation(venv):
    """Check the package's metadata, write model.gguf, and generate on the default device."""
    python, syclone = (venv / SCRIPTS / name for name in ("python", "syclone"))
    assert run_command(syclone, "--version").stdout.split() == ["syclone", PROJECT["version"]]
    assert any(venv.rglob("syclone-*.dist-info/licenses/LICENSE"))
    run_command(python, "-c", f"{ASSERT_TYPED}; {WRITE_MODEL}", ROOT / "tests")
    assert run_command(syclone, *RUN_ARGUMENTS).stdout == EXPECTED_OUTPUT


def assert_install_hint(venv, extra, result):
    """Assert that `result` failed with one line that says how to install `extra`."""
    assert result.returncode == 1 and re.fullmatch("error: .*\n", result.stderr), result
    assert f"syclone[{extra}]" in result.stderr, result
    is_after_3_14 = evaluate_expression(venv, "sys.version_info >= (3, 15)") == "True"
    requires_3_14 = is_after_3_14 and extra in ("sycl", "ray")
    assert ("Python 3.14" in result.stderr) == requires_3_14, result


def check_backend(venv, backend):
    """Request `backend`, which must either run or report why it cannot. Return the outcome."""
    command = [venv / SCRIPTS / "syclone", *RUN_ARGUMENTS, "--device", backend]
    result = run_command(*command, check=False)
    if not has_module(venv, MODULE_BY_BACKEND[backend]):
        assert_install_hint(venv, backend, result)
    elif result.returncode == 0:
        assert result.stdout == EXPECTED_OUTPUT, result
        return f"runs on {backend}"
    else:
        assert f"syclone[{backend}]" not in result.stderr, result
    assert re.fullmatch(f"error: .*cannot use {backend}.*\n", result.stderr), result
    return result.stderr.strip()


def check_ray(venv):
    """Import Ray Serve or, if Ray is absent, check the error of `--ray`. Return the outcome."""
    if has_module(venv, "ray"):
        run_command(venv / SCRIPTS / "python", "-c", "import ray.serve")
        return "imports ray.serve"
    command = [venv / SCRIPTS / "syclone", "serve", "model.gguf", "--ray", "auto"]
    result = run_command(*command, check=False)
    assert_install_hint(venv, "ray", result)
    return result.stderr.strip()


def check_extras(venv, extras):
    """Yield an outcome for each backend in `extras` (`sycl` if it has none), and for Ray."""
    backends = {BACKEND_BY_EXTRA[extra] for extra in extras if extra in BACKEND_BY_EXTRA}
    for backend in sorted(backends) or ["sycl"]:
        yield check_backend(venv, backend)
    if "ray" in extras:
        yield check_ray(venv)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--extras", nargs="*", default=EXTRAS, help="one installation each; join extras with commas"
    )
    parser.add_argument("--pythons", nargs="+", default=PYTHONS, help="versions or executables")
    parser.add_argument("--all", action="store_true", help="each combination, not each extra once")
    parser.add_argument("--pip", action="store_true", help="install with pip, which is slower")
    parser.add_argument("--resolve", action="store_true", help="also check other platforms' wheels")
    arguments = parser.parse_args()
    if unknown := {name for names in arguments.extras for name in names.split(",")} - {*EXTRAS}:
        parser.error(f"unknown extra '{min(unknown)}': use {', '.join(EXTRAS)}")
    return arguments


def main():
    arguments = parse_arguments()
    if arguments.resolve:
        check_resolution(PYTHONS)
    cases = zip(arguments.extras, itertools.cycle(arguments.pythons), itertools.cycle(SOURCES))
    if arguments.all:
        cases = itertools.product(arguments.extras, arguments.pythons, SOURCES)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ.pop("PYTHONPATH", None)
        os.environ["SYCLONE_CACHE"] = str(Path(directory, "cache"))
        run_command(*UV, "build", "--wheel", "--out-dir", directory, ROOT)
        wheel = next(Path(directory).glob("*.whl"))
        urls = {"wheel": wheel.as_uri(), "git": f"git+{ROOT.as_uri()}"}
        venv = Path(directory, "my venv")
        for extras, python, source in cases:
            name = "syclone" if extras == "none" else f"syclone[{extras}]"
            create_environment(venv, python, f"{name} @ {urls[source]}", arguments.pip)
            check_installation(venv)
            for outcome in check_extras(venv, extras.split(",")):
                print(f"{name}, {source}, Python {python}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
