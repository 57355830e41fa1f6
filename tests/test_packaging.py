"""The files that state the project's version, Python version and dependencies agree."""

import tomllib
from pathlib import Path

import yaml
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

import dcelib

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))


def test_every_installer_selects_the_same_python():
    version = (ROOT / ".python-version").read_text().strip()
    supported = SpecifierSet(PYPROJECT["project"]["requires-python"])
    assert list(supported.filter(f"3.{minor}" for minor in range(10, 30))) == [version]
    assert f"python={version}" in yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    assert f"uv venv --python {version} " in (ROOT / "README.md").read_text("utf-8")


def test_lower_bounds_are_the_versions_that_ci_pins():
    pins = set((ROOT / ".ci/constraints.txt").read_text().split())
    declared = [*PYPROJECT["project"]["dependencies"], *PYPROJECT["dependency-groups"]["dev"]]
    for requirement in map(Requirement, declared):
        if requirement.marker is None or requirement.marker.evaluate():
            (lower_bound,) = (item.version for item in requirement.specifier if item.operator == ">=")
            assert f"{requirement.name}=={lower_bound}" in pins


def test_version_is_stated_alike_everywhere():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text("utf-8"))
    assert PYPROJECT["project"]["version"] == citation["version"] == dcelib.__version__
