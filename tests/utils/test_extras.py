"""Installation hints, and their agreement with the environment markers in pyproject.toml."""

import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from syclone.utils import extras

PYPROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
EXTRAS = PYPROJECT["project"]["optional-dependencies"]


def set_python_version(monkeypatch, minor):
    monkeypatch.setattr(extras, "sys", SimpleNamespace(version_info=(3, minor, 1, "final", 0)))


@pytest.mark.parametrize(
    ("extra", "minor", "requirement"),
    [("sycl", 14, "syclone[sycl]"), ("cuda", 15, "syclone[cuda]"), ("", 15, "syclone")],
)
def test_hint_for_supported_extra_is_pip_command(monkeypatch, extra, minor, requirement):
    set_python_version(monkeypatch, minor)
    assert extras.get_install_hint(extra) == f'pip install "{requirement}"'


@pytest.mark.parametrize("extra", ["sycl", "mkl", "ray"])
def test_hint_for_unsupported_extra_names_required_python(monkeypatch, extra):
    set_python_version(monkeypatch, 15)
    assert extras.get_install_hint(extra) == (
        f"the {extra} extra has no wheels for Python 3.15: "
        f'use Python 3.14 and pip install "syclone[{extra}]"'
    )


@pytest.mark.parametrize("extra", EXTRAS)
def test_supported_versions_match_environment_markers(monkeypatch, extra):
    requirements = [r for r in map(Requirement, EXTRAS[extra]) if r.name != "syclone"]
    platforms = [
        {"sys_platform": "linux", "platform_machine": "x86_64"},
        {"sys_platform": "win32", "platform_machine": "AMD64"},
    ]
    for minor in range(12, 17):
        set_python_version(monkeypatch, minor)
        environments = [platform | {"python_version": f"3.{minor}"} for platform in platforms]
        for requirement in requirements:
            selected = not requirement.marker or any(map(requirement.marker.evaluate, environments))
            assert selected == extras.is_extra_supported(extra), (requirement, minor)
