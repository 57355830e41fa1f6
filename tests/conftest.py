import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def skip_or_fail(reason):
    """A skip on a developer's machine is a failure in CI, where everything must run."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("DCELIB_DATA")
    if not directory or not Path(directory).is_dir():
        skip_or_fail("set DCELIB_DATA to the directory of public scans and OSIPI vectors")
    return Path(directory).resolve()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        skip_or_fail("Chromium is not on PATH")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=["--enable-unsafe-swiftshader"])
        yield chromium
        chromium.close()


@pytest.fixture
def run_notebook(tmp_path):
    """Run notebooks/NAME.ipynb, or a path, through papermill in tmp_path; return the executed notebook."""
    import papermill

    from dcelib import bundled

    def run(name, **parameters):
        path = (bundled.NOTEBOOKS / name).with_suffix(".ipynb")
        options = {"cwd": tmp_path, "kernel_name": "python3", "request_save_on_cell_execute": False}
        return papermill.execute_notebook(
            path, tmp_path / "executed.ipynb", parameters, progress_bar=False, **options
        )

    return run


@pytest.fixture(scope="session")
def phantom_files(tmp_path_factory):
    """The phantom as a researcher would have it: the options that name its files and acquisition."""
    import nibabel as nib

    from dcelib.phantoms.scan import tumour_phantom

    study, directory = tumour_phantom(1), tmp_path_factory.mktemp("scan")
    nib.save(nib.Nifti1Image(study.signal, study.affine), directory / "scan.nii")
    nib.save(nib.Nifti1Image(study.tumour.astype("uint8"), study.affine), directory / "mask.nii.gz")
    files = {"series": str(directory / "scan.nii"), "mask": str(directory / "mask.nii.gz")}
    return {**files, "frame_time": study.times_s[1], **study.stated}


@pytest.fixture(scope="session")
def small_phantom():
    from dcelib.phantoms.scan import tumour_phantom

    return tumour_phantom(7, shape=(36, 30, 4), frames=40, snr=60)


@pytest.fixture(scope="session")
def run_command():
    """Run `dcelib *arguments` in this process, with `options` as flags."""
    from click.testing import CliRunner

    from dcelib.cli import main

    def run(*arguments, **options):
        for name, value in options.items():
            arguments += (value,) if name == "series" else (f"--{name.replace('_', '-')}", value)
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    return run
