import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import nibabel as nib
import numpy as np
import papermill
import pytest

from dcelib import Settings, bundled
from dcelib._utils.progress import show_progress
from dcelib.bundled import ANALYSIS_NOTEBOOK
from dcelib.phantoms.scan import tumour_phantom


def read_summary(directory):
    return json.loads((directory / "summary.json").read_bytes())


@pytest.fixture(scope="module")
def result(phantom_files, tmp_path_factory, run_command):
    out = tmp_path_factory.mktemp("run") / "my result"
    assert run_command("analyze", out=out, **phantom_files).exit_code == 0
    return out


def test_analyze_writes_complete_result(result):
    study, summary = tumour_phantom(1), read_summary(result)
    expected = {"report.html", "analysis.ipynb", "settings.yaml", "summary.json", "aif.csv", "maps"}
    assert expected <= {path.name for path in result.iterdir()}
    assert list(result.parent.iterdir()) == [result]
    assert summary["format"] == 1
    assert summary["compartments"]["kep_per_min"] == pytest.approx(study.truth["kep"], rel=0.05)
    for name in ("ktrans", "kep", "ve", "vp", "delay", "compartments"):
        image = nib.load(result / "maps" / f"{name}.nii.gz")
        assert image.shape[:3] == study.shape
        assert np.allclose(image.affine, study.affine)
        assert np.isnan(image.get_fdata()[~study.tumour]).all()
        assert "Units" in json.loads((result / "maps" / f"{name}.json").read_bytes())
    local = image.get_fdata()[study.tumour]
    assert local.mean(axis=0) == pytest.approx(study.truth["local"][study.tumour].mean(axis=0), rel=0.15)


def test_saved_settings_reproduce_summary(result, tmp_path, run_command):
    run_command("analyze", "--no-report", settings=result / "settings.yaml", out=tmp_path / "again")
    assert read_summary(tmp_path / "again") == read_summary(result)
    assert not (tmp_path / "again" / "report.html").exists()


def test_notebook_matches_command(result, phantom_files, run_notebook, tmp_path):
    executed = run_notebook("05_analysis", out="again", no_report=True, **phantom_files)
    assert not (tmp_path / "again" / "report.html").exists()
    assert read_summary(tmp_path / "again") == read_summary(result)
    assert set(Settings.model_fields) <= {
        line.split(" = ")[0] for line in executed.cells[1].source.splitlines()
    }


def test_unknown_notebook_parameter_raises(run_notebook):
    with pytest.raises(papermill.PapermillExecutionError, match="no parameter compartmnts"):
        run_notebook(ANALYSIS_NOTEBOOK.stem, compartmnts=3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"flip": 200}, "flip (degrees) must be"),
        ({"mask": "absent.nii"}, "absent.nii"),
        ({"seed_voxel": "1,2,3"}, "not both"),
    ],
)
def test_bad_input_gives_one_message_and_no_directory(phantom_files, tmp_path, change, cause, run_command):
    run = run_command("analyze", out=tmp_path / "result", **phantom_files | change)
    assert run.exit_code == 1
    assert cause in run.stderr
    assert len(run.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_analyze_requires_series(tmp_path, run_command):
    assert "No scan was given" in run_command("analyze", out=tmp_path / "result").stderr


def test_second_demo_keeps_first_result(tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert "Fast:" in run_command("demo", "--no-report").stdout
    assert sorted(path.name for path in (tmp_path / "results").iterdir()) == ["phantom", "phantom-run2"]


def test_notebooks_command_keeps_existing_files(tmp_path, run_command):
    (tmp_path / ANALYSIS_NOTEBOOK.name).write_text("edited")
    run_command("notebooks", tmp_path)
    assert len(list(tmp_path.iterdir())) == len(list(bundled.NOTEBOOKS.glob("*.ipynb")))
    assert (tmp_path / ANALYSIS_NOTEBOOK.name).read_text() == "edited"


def test_help_needs_no_numerical_library():
    code = "import sys, dcelib.cli; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_nifti_run_imports_no_unused_library(phantom_files, tmp_path):
    code = (
        "import sys, dcelib.cli; dcelib.cli.main(standalone_mode=False); print(*sys.modules); import pydicom"
    )
    flags = [
        f"--{name.replace('_', '-')}={value}" for name, value in phantom_files.items() if name != "series"
    ]
    command = [
        sys.executable,
        "-c",
        code,
        "analyze",
        phantom_files["series"],
        *flags,
        "--out",
        tmp_path / "result",
    ]
    modules = set(subprocess.check_output(command, text=True).splitlines()[-1].split())
    assert "plotly" in modules
    assert not modules & {"IPython", "matplotlib", "nbformat", "pandas", "pydicom", "scipy.stats", "sklearn"}


def test_result_notebook_has_figures_and_reruns_without_scan(result, tmp_path, run_notebook):
    notebook = nbformat.read(result / "analysis.ipynb", 4)
    nbformat.validate(notebook)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("application/vnd.plotly.v1+json" in output.get("data", {}) for output in outputs) == 8
    pages = [output.get("data", {}).get("text/html", "") for output in outputs]
    assert [index for index, page in enumerate(pages) if "* plotly.js v" in page] == [0]
    assert "<th>Compartment</th>" in pages[2] and "extended Tofts" in outputs[-1].text
    shutil.copytree(result, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("settings.yaml"))
    assert "extended Tofts" in str(run_notebook(tmp_path / "analysis").cells[-3].outputs)


def test_only_settings_file_holds_input_paths(small_phantom, tmp_path, run_command):
    directory = tmp_path / "DOE_JANE_19610203"
    (directory / "dynamic").mkdir(parents=True)
    for frame in range(small_phantom.signal.shape[3]):
        image = nib.Nifti1Image(small_phantom.signal[..., frame], small_phantom.affine)
        nib.save(image, directory / "dynamic" / f"DOE_{frame}.nii")
    nib.save(
        nib.Nifti1Image(small_phantom.signal[:9, :9, :, 0], np.eye(4)), directory / "dynamic" / "DOE.nii"
    )
    nib.save(
        nib.Nifti1Image(small_phantom.tumour.astype("uint8"), small_phantom.affine), directory / "DOE.nii"
    )
    options = {
        "series": directory / "dynamic",
        "mask": directory / "DOE.nii",
        "frame_time": 4,
        "tr_ms": 4,
        "flip": 25,
    }
    assert run_command("analyze", out=tmp_path / "result", **options).exit_code == 0
    files = [path for path in (tmp_path / "result").rglob("*") if path.is_file() and path.suffix != ".gz"]
    leaks = {
        path.name for path in files if re.search(rb"DOE[_.]|" + re.escape(bytes(tmp_path)), path.read_bytes())
    }
    assert leaks == {"settings.yaml"}
    assert "only file" in (tmp_path / "result" / "settings.yaml").read_text().splitlines()[0]


@pytest.mark.parametrize("name", ["~scan.nii", os.fsdecode(b"sc\xe4n.nii")])
def test_unusual_file_name_is_analysed(name, small_phantom, tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    options = {"series": name, "frame_time": 4, "tr_ms": 4, "flip": 25}
    assert "does not exist" in run_command("analyze", "--no-report", out="first", **options).stderr
    Path(name).write_bytes(nib.Nifti1Image(small_phantom.signal, small_phantom.affine).to_bytes())
    assert run_command("analyze", "--no-report", out="first", **options).exit_code == 0
    assert run_command("analyze", "--no-report", settings="first/settings.yaml", out="second").exit_code == 0
    assert read_summary(tmp_path / "first") == read_summary(tmp_path / "second")


def test_missing_values_are_worded_as_flags(phantom_files, tmp_path, run_command):
    stderr = run_command("analyze", series=phantom_files["series"], out=tmp_path / "result").stderr
    assert "--frame-time, --tr-ms, --flip" in stderr


def test_progress_bar_is_quiet_outside_terminal(capsys):
    assert sum(show_progress(range(10_000), "Counting")) == sum(range(10_000))
    assert capsys.readouterr().err == ""


def test_student_notebooks_have_no_solutions(tmp_path, run_command):
    run_command("notebooks", tmp_path, "--student")
    name = "01_signal_and_tofts.ipynb"
    student, full = (nbformat.read(directory / name, 4) for directory in (tmp_path, bundled.NOTEBOOKS))
    assert sum(len(cell.source) for cell in student.cells) < sum(len(cell.source) for cell in full.cells)
