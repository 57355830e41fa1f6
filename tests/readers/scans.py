"""A tiny scan on an oblique grid, and ways to save it."""

import json
import subprocess

import nibabel as nib
import numpy as np
from nibabel.affines import from_matvec
from nibabel.eulerangles import euler2mat

AFFINE = from_matvec(euler2mat(0.3, -0.5, 0.9) * [1.5, 2, 4], [-20, 31, 7])
TIMES_S = np.array([0, 4.25, 8.5, 13, 18.5, 25])
SIGNAL = np.random.default_rng(0).integers(100, 4000, (8, 7, 3, 6)).astype(np.uint16)


def write_nifti(path, data=SIGNAL, affine=AFFINE, step=5, unit="sec", **sidecar):
    image = nib.Nifti1Image(data, affine, dtype=data.dtype)
    image.header["pixdim"][4] = step
    image.header.set_xyzt_units("mm", unit)
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image, path)
    if sidecar:
        path.with_name(path.name.split(".")[0] + ".json").write_text(json.dumps(sidecar))
    return path


def reorient_image(data, affine, axes, signs):
    """The same image with its axes permuted and reversed."""
    image = nib.Nifti1Image(data, affine, dtype=data.dtype).as_reoriented(np.column_stack([axes, signs]))
    return np.asarray(image.dataobj), image.affine


def get_codes(source):
    """Return the codes of a study's diagnostics, or of a list of them."""
    return [diagnostic.code for diagnostic in getattr(source, "diagnostics", source)]


def run_dcm2niix(dicom_directory, output_directory):
    import dcm2niix

    output_directory.mkdir()
    command = [dcm2niix.bin, "-z", "n", "-f", "%d_%s", "-o", output_directory, dicom_directory]
    subprocess.run(command, check=True, capture_output=True, timeout=60)
    return output_directory
