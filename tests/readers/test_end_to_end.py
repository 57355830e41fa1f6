"""What must hold from the files to the result directory."""

import gzip
import json
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
from click.testing import CliRunner

from dcelib import Analysis
from dcelib.cli import main
from dcelib.phantoms.scan import tumour_phantom
from dcelib.relaxometry import spgr
from tests.readers import dicom_writer as dicom
from tests.readers.scans import AFFINE, SIGNAL, TIMES_S, get_codes, reorient_image, write_nifti

ACQUISITION = {"RepetitionTime": 4, "FlipAngle": 25}


@pytest.fixture(scope="module")
def phantom():
    return tumour_phantom(shape=(48, 40, 4), voxel_mm=(5, 5, 10), frames=45, frame_time=5)


@pytest.fixture(scope="module")
def mask(phantom, tmp_path_factory):
    return write_nifti(
        tmp_path_factory.mktemp("mask") / "mask.nii", phantom.tumour.astype("u1"), phantom.affine
    )


@pytest.fixture(scope="module")
def clean(phantom, mask):
    series = write_nifti(mask.with_name("dce.nii"), phantom.signal, phantom.affine)
    return Analysis(series=series, mask=mask, tr_ms=4, flip=25)


def assert_same_results(analysis, clean, rtol=1e-3):
    assert analysis.input_function.source == clean.input_function.source == "artery"
    np.testing.assert_allclose(analysis.input_function.plasma, clean.input_function.plasma, atol=rtol)
    for name in ("ktrans", "kep"):
        np.testing.assert_allclose(
            getattr(analysis.compartments, name), getattr(clean.compartments, name), rtol
        )
    found, expected = (
        nib.as_closest_canonical(nib.Nifti1Image(one.maps["ktrans"].values, one.study.affine)).get_fdata()
        for one in (analysis, clean)
    )
    np.testing.assert_allclose(found, expected, rtol, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_reorienting_changes_nothing(tmp_path, phantom, clean, seed):
    rng = np.random.default_rng(seed)
    reoriented = reorient_image(phantom.signal, phantom.affine, rng.permutation(3), rng.choice([1, -1], 3))
    assert_same_results(clean.replace(series=write_nifti(tmp_path / "a.nii", *reoriented)), clean)


@pytest.mark.parametrize(("peak", "kind"), [(1e-3, "f4"), (1e9, "f8"), (2**15 - 1, "i2"), (2**16 - 1, "u2")])
def test_rescaling_changes_nothing_even_at_the_end_of_a_type(tmp_path, phantom, clean, peak, kind):
    gain = peak / float(phantom.signal.max())
    scaled = phantom.signal * (gain if "f" in kind else np.floor(gain))
    series = write_nifti(tmp_path / "a.nii", scaled.astype(kind), phantom.affine)
    assert_same_results(clean.replace(series=series), clean)


@pytest.mark.parametrize(("seed", "vendor"), list(enumerate(["per_frame", "ge"])))
def test_shuffling_the_files_and_shifting_the_clock_change_nothing(
    tmp_path, phantom, mask, clean, seed, vendor
):
    start_s = 86_400 - np.random.default_rng(seed).uniform(0, 200)
    images = dicom.create_slices(
        phantom.signal, phantom.affine, phantom.times_s, vendor, start_s=start_s, **ACQUISITION
    )
    dicom.save_images(tmp_path, images, seed=seed)
    assert_same_results(Analysis(series=tmp_path, mask=mask), clean)


def run_cli(*arguments, setup_code="pass"):
    program = f"from dcelib.cli import main; {setup_code}; main()"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def test_no_identifier_reaches_any_output(tmp_path, phantom, mask):
    scan, out = tmp_path / "scan", tmp_path / "out"
    images = [dicom.create_slices(SIGNAL, AFFINE, TIMES_S, series=9)]
    images += dicom.create_slices(phantom.signal, phantom.affine, phantom.times_s, **ACQUISITION)
    for file in dicom.save_images(scan, images):  # Siemens names its files after the patient
        file.rename(file.with_name(f"QUIBBLEWICK.{file.name}.IMA"))
    runs = [
        run_cli("inspect", scan),
        run_cli("inspect", scan, "--series-number", 5),
        run_cli("analyze", scan, "--series-number", 5, "--mask", mask, "--out", out),
    ]
    assert [done.returncode for done in runs] == [1, 0, 0], runs
    outputs = {str(done.args): (done.stdout + done.stderr).encode() for done in runs}
    for file in filter(lambda path: path.is_file(), out.rglob("*")):
        outputs[file.name] = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    assert {"report.html", "analysis.ipynb", "ktrans.nii.gz"} <= set(outputs)
    assert "AcquisitionTime" in json.loads(outputs["summary.json"])["acquisition"]["frame_time"]["source"]
    planted = [*dicom.IDENTIFIERS.values(), dicom.STUDY_UID, "Quibblewick", "Zebulon", "Ondine"]
    found = [
        (name, text) for name in outputs for text in planted if text.lower().encode() in outputs[name].lower()
    ]
    assert not found


@pytest.mark.parametrize("damaged", ["series", "mask"])
def test_truncated_file_gives_one_line_and_no_result(tmp_path, clean, damaged):
    files = clean.settings.paths()
    cut = tmp_path / "cut.nii"
    cut.write_bytes(files[damaged].read_bytes()[: -files[damaged].stat().st_size // 2])
    files[damaged] = cut
    options = ["--mask", files["mask"], "--tr-ms", 4, "--flip", 25, "--no-report", "--out", tmp_path / "out"]
    result = CliRunner().invoke(main, ["analyze", *map(str, [files["series"], *options])])
    (line,) = result.output.splitlines()
    assert result.exit_code == 1 and "cut.nii is damaged" in line
    assert list(tmp_path.iterdir()) == [cut]


def write_oversized_header(directory, name, shape):
    """A few bytes whose header claims `shape`."""
    file = directory / name
    if name == "a.dcm":
        (image,) = dicom.flatten_images(dicom.create_slices(SIGNAL[:, :, :1, :1], AFFINE, [0]))
        image.Columns, image.Rows = shape[:2]
        dicom.save_images(directory, image)[0].rename(file)
    elif name == "a.nrrd":
        sizes = " ".join(map(str, shape))
        file.write_text(
            f"NRRD0004\ntype: short\ndimension: 4\nsizes: {sizes}\nendian: little\nencoding: raw\n\n.."
        )
    else:
        header = nib.Nifti1Header()
        header.set_data_shape(shape)
        file.write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    return file


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("a.nii.gz", (30_000, 30_000, 500, 100), "beyond the limit"),
        ("a.nii.gz", (512, 512, 100, 100), "truncated"),
        ("a.nrrd", (9, 9, 9, 20_000_000), "beyond the limit"),
        ("a.dcm", (60_000, 60_000), "beyond the limit"),
    ],
)
def test_oversized_header_is_refused_under_memory_limit(tmp_path, monkeypatch, name, shape, cause):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # each thread reserves address space
    cap = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))"
    done = run_cli("inspect", write_oversized_header(tmp_path, name, shape), setup_code=cap)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and name in line and cause in line


def test_flip_angles_in_export_set_t1_unless_overridden(tmp_path, phantom, mask):
    tags = {"RepetitionTime": 4, "SeriesDescription": "vfa"}
    images = dicom.create_slices(phantom.signal, phantom.affine, phantom.times_s, **ACQUISITION)
    for number, flip in enumerate([2, 15], 1):
        volume = np.full((*phantom.shape, 1), 1e5 * spgr(0.7, flip, 4), np.uint16)
        images += dicom.create_slices(volume, phantom.affine, [-100], series=number, FlipAngle=flip, **tags)
    dicom.save_images(tmp_path, images)
    found = Analysis(series=tmp_path, mask=mask, aif="parker", compartments="none", motion="none")
    expected, overridden = found.replace(t1=0.7), found.replace(t1=1.4)
    np.testing.assert_allclose(found.tumour_curves, expected.tumour_curves, rtol=0.01, atol=1e-3)
    assert "flip_series_found" in get_codes(found.result)
    assert "flip_series_found" not in get_codes(overridden.result)
