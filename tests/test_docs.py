"""The docs' examples run, their links lead somewhere, and the project's files agree with each other."""

import doctest
import importlib
import pkgutil
import re
import shlex
import shutil
from pathlib import Path

import nbformat
import nibabel as nib
import numpy as np
import pytest
from click.testing import CliRunner

import dcelib
from dcelib import Settings
from dcelib.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GLOBALS = {"dcelib": dcelib, "np": np, "Path": Path}  # what every docstring example may assume


def extract_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)


def extract_commands(page):
    lines = re.findall(
        r"^(?:\w*\$ )?(?:uv run )?dcelib (\w.*)", page.read_text("utf-8").replace("\\\n", ""), re.M
    )
    return [shlex.split(line, comments=True) for line in lines if line.split()[0] in main.commands]


def test_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(
        "".join(extract_blocks("docs/api.md", "python") + extract_blocks("docs/voxel-maps.md", "python")),
        names,
    )
    assert names["cam"].kep == pytest.approx(names["analysis"].study.truth["kep"], rel=0.05)
    assert names["same"].summary() == names["patlak"].summary()


def test_readme_command_and_example_settings_run(phantom_files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nib.save(nib.load(phantom_files["series"]), "scan.nii.gz")
    shutil.copy(phantom_files["mask"], "tumour.nii.gz")
    words = next(words for words in extract_commands(PAGES[0]) if words[0] == "analyze")
    assert "Fast:" in CliRunner().invoke(main, [*words, "--no-report"]).stdout
    Path("settings.yaml").write_text(extract_blocks("docs/outputs.md", "yaml")[0])
    assert all(path.exists() for path in Settings.load("settings.yaml").paths().values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_options_exist(page):
    text = re.sub(r"(?m)^    .*", "", page.read_text("utf-8"))  # formulas can look like links
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
    for command, *words in extract_commands(page):
        known = {option for parameter in main.commands[command].params for option in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= known | {"--help"}


def test_notebooks_have_parameters_and_no_outputs():
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        cells = nbformat.read(path, as_version=4).cells
        assert any("parameters" in cell.metadata.get("tags", []) for cell in cells), path.name
        assert not any(cell.get("outputs") for cell in cells), path.name


def find_doctests():
    names = [module.name for module in pkgutil.walk_packages(dcelib.__path__, "dcelib.")]
    modules = [dcelib, *map(importlib.import_module, names)]
    tests = (test for module in modules for test in doctest.DocTestFinder().find(module, extraglobs=GLOBALS))
    return [test for test in tests if test.examples]


@pytest.mark.parametrize("test", find_doctests(), ids=lambda test: test.name)
def test_docstring_examples_hold(test, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test).failed
