"""CPU time of each reader, the analysis, `load_result` and each export, on two sizes of scan.

python -m benchmarks.scaling

The larger scan has ten times the slices, and so ten times the files, voxels and ROI. Imports are excluded.
"""

import re
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np
import pydicom
import SimpleITK as sitk
from nibabel.testing import data_path

from dcelib import Analysis, load_result, readers
from dcelib.phantoms.scan import tumour_phantom
from dcelib.settings import EXPORT_FORMATS
from dcelib.writers import export_result
from tests.readers import dicom_writer, test_bruker, test_rois

SEED, SHAPE, FRAME_COUNT, FRAME_TIME_S = 7, (128, 128, 6), 36, 5.0

type Case = tuple[str, Callable[[], object], str, Callable[[], object] | None]  # and a library to compare


def measure_cpu_s(function: Callable[[], object]) -> float:
    """Return the least CPU time of two calls."""
    durations_s = []
    for _ in range(2):
        start = time.process_time()
        function()
        durations_s.append(time.process_time() - start)
    return min(durations_s)


def write_parrec(path: Path, signal: np.ndarray) -> None:
    """Write `signal` under the header of one of nibabel's PAR files."""
    text = (data_path / "phantom_varscale.PAR").read_text()
    text = re.sub(r"(slices/locations +: +)\d+", rf"\g<1>{signal.shape[2]}", text)
    text = re.sub(r"(number of dynamics +: +)\d+", rf"\g<1>{signal.shape[3]}", text)
    lines = text.splitlines()
    fields = next(line for line in lines if line.strip()[:1].isdigit()).split()
    lines = [line for line in lines if not line.strip()[:1].isdigit()]
    for image, (frame, index) in enumerate(np.ndindex(signal.shape[:1:-1])):
        fields[0], fields[2], fields[6], fields[31] = index + 1, frame + 1, image, frame * FRAME_TIME_S
        fields[9:11] = signal.shape[:2]
        lines.append(" ".join(map(str, fields)))
    path.write_text("\n".join(lines))
    path.with_suffix(".REC").write_bytes(signal.tobytes("F"))


def iterate_series_readers(directory: Path, signal: np.ndarray, affine: np.ndarray) -> Iterator[Case]:
    times_s = FRAME_TIME_S * np.arange(FRAME_COUNT)
    images = dicom_writer.create_slices(signal, affine, times_s, RepetitionTime=4, FlipAngle=25)
    files = dicom_writer.save_images(directory / "dicom", images)
    (enhanced,) = dicom_writer.save_images(directory / "enhanced", dicom_writer.create_enhanced(images))
    with zipfile.ZipFile(directory / "dicom.zip", "w") as archive:
        for file in files:
            archive.write(file, file.name)
    nib.save(nib.Nifti1Image(signal, affine), directory / "scan.nii.gz")
    (directory / "volumes").mkdir()
    for frame in range(FRAME_COUNT):
        nib.save(nib.Nifti1Image(signal[..., frame], affine), directory / f"volumes/frame{frame}.nii")
    nrrd.write(str(directory / "scan.nrrd"), signal, compression_level=1)
    sitk.WriteImage(sitk.GetImageFromArray(signal.T, isVector=False), directory / "scan.mha", True, 1)
    write_parrec(directory / "scan.PAR", signal)
    test_bruker.write_scan(directory / "bruker", signal.reshape(*SHAPE[:2], -1, 6, order="F"), is_3d=True)

    def read_with_nibabel(path: Path) -> np.ndarray:
        return np.asarray(nib.load(path).dataobj)

    for label, name, library, read in [
        ("DICOM files", "dicom", "pydicom", lambda _: [pydicom.dcmread(file).pixel_array for file in files]),
        ("DICOM in a zip", "dicom.zip", "", None),
        (
            "Enhanced DICOM",
            "enhanced",
            "pydicom, pixels only",
            lambda _: pydicom.dcmread(enhanced).pixel_array,
        ),
        ("NIfTI, gzip", "scan.nii.gz", "nibabel", read_with_nibabel),
        ("NIfTI, a file a frame", "volumes", "", None),
        ("NRRD, gzip", "scan.nrrd", "pynrrd", lambda path: nrrd.read(str(path))),
        (
            "MetaImage, zlib",
            "scan.mha",
            "SimpleITK",
            lambda path: sitk.GetArrayFromImage(sitk.ReadImage(path)),
        ),
        ("PAR/REC", "scan.PAR", "nibabel", read_with_nibabel),
        ("ParaVision", "bruker", "", None),
    ]:
        path = directory / name
        yield label, partial(readers.read_study, path), library, read and partial(read, path)


def iterate_cases(directory: Path, factor: int) -> Iterator[Case]:
    phantom = tumour_phantom(SEED, shape=SHAPE, frames=FRAME_COUNT, frame_time=FRAME_TIME_S, snr=1000)
    signal, affine = phantom.signal.repeat(factor, 2), phantom.affine @ np.diag([1, 1, 1 / factor, 1])
    noise = 16 * np.random.default_rng(SEED).standard_normal(signal.shape, np.float32)
    signal = np.asfortranarray(np.abs(signal + noise), np.int16)
    yield from iterate_series_readers(directory, signal, affine)

    series, mask, result = directory / "dicom", directory / "mask.nii.gz", directory / "result"
    nib.save(nib.Nifti1Image(phantom.tumour.repeat(factor, 2).astype(np.uint8), affine), mask)
    yield "Analysis, with its report", lambda: Analysis(series=series, mask=mask).save(result, True), "", None
    yield "`load_result`", partial(load_result, result), "", None
    for name in EXPORT_FORMATS:
        export = partial(export_result, result, name, directory / f"export_{name}", overwrite=True)
        yield f"Export, {name}", export, "", None

    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    circle = 64 + 20 * np.column_stack([np.cos(angles), np.sin(angles)])
    contours = [np.insert(circle, 2, index, axis=1) for index in range(signal.shape[2])]
    structures = test_rois.write_structure_set(directory / "contours", {(1, "Tumour"): contours}, affine)
    study = readers.read_study(directory / "scan.nii.gz")
    for label, path in {
        "NIfTI": mask,
        "DICOM SEG": directory / "export_dicom/rois.dcm",
        "RTSTRUCT": structures,
    }.items():
        yield f"Mask, {label}", partial(readers.read_rois, path, study), "", None


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        print("| Work | CPU seconds | Ten times larger | Growth | Larger, over a plain read |")
        print("|---" * 5 + "|")
        for (label, run_small, *_), (_, run_large, library, read) in zip(
            iterate_cases(Path(small), 1), iterate_cases(Path(large), 10)
        ):
            small_s, large_s = measure_cpu_s(run_small), measure_cpu_s(run_large)
            comparison = f"{large_s / measure_cpu_s(read):.1f} ({library})" if read else ""
            print(
                f"| {label} | {small_s:.3f} | {large_s:.2f} | {large_s / small_s:.1f} | {comparison} |",
                flush=True,
            )
