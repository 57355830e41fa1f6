"""NIfTI, Analyze and the other single-image formats that nibabel reads."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy

from dcelib._utils.files import translate_read_errors
from dcelib.errors import InputError
from dcelib.readers.raw import read_voxels
from dcelib.readers.sidecars import apply_sidecar
from dcelib.readers.stack import ReadRequest, Stack, check_size, create_colour_error, reshape_to_volumes

MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # by NIfTI unit code: metres and microns
TIME_UNITS = {8: "sec", 16: "msec", 24: "usec"}
GZIP_MAGIC = b"\x1f\x8b"
HEADER_SIZES = {size.to_bytes(4, order) for size in (348, 540) for order in ("little", "big")}
ENCODINGS = {".gz": "gzip", ".mgz": "gzip", ".bz2": "bzip2", ".zst": "zstd"}


def open_image(path: Path) -> Any:
    """Return the nibabel image at `path`, with its voxels unread."""
    with translate_read_errors(path, "in the format that its extension names"):
        if path.name.lower().endswith((".nii", ".nii.gz")):
            _check_compression(path)
        image = nib.load(path.absolute())  # nibabel would expand a leading ~
    if not isinstance(image, nib.spatialimages.SpatialImage):
        raise InputError(f"{path} holds a surface, which is not supported. Give a volume.")
    return image


def _check_compression(path: Path) -> None:
    """Browsers and archive tools compress or decompress a file without renaming it."""
    with path.open("rb") as stream:
        head = stream.read(4)
    is_named_gzip = path.suffix.lower() == ".gz"
    if head in HEADER_SIZES if is_named_gzip else head.startswith(GZIP_MAGIC):
        cause = "is not compressed: remove .gz from" if is_named_gzip else "is compressed: add .gz to"
        raise InputError(f"{path} {cause} its name.")


def read_nifti(path: Path, request: ReadRequest) -> Stack:
    return convert_image(open_image(path), request, path)


def convert_image(image: Any, request: ReadRequest, path: Path | None = None) -> Stack:
    """Return a nibabel image as a `Stack`. `path` is its file; without one it is an image in memory."""
    name, proxy = path or "The image", image.dataobj
    check_size(name, image.shape)
    if image.get_data_dtype().kind not in "iufc":
        raise create_colour_error(name)
    if type(proxy) is ArrayProxy and isinstance(proxy.file_like, str):
        # nibabel would hold a compressed image twice, and scale it in float64.
        file = Path(proxy.file_like)
        # A denormal slope is a stray bit in a field that Analyze left unused.
        slope = float(proxy.slope) if abs(proxy.slope) >= np.finfo(np.float32).tiny else 1.0
        encoding, scaling = ENCODINGS.get(file.suffix.lower(), "raw"), (slope, float(proxy.inter))
        data = read_voxels(
            file, proxy.shape, proxy.dtype, request, encoding=encoding, skip=proxy.offset, scaling=scaling
        )
    else:
        with translate_read_errors(name):
            data = np.asarray(proxy) if nib.is_proxy(proxy) else proxy
        data = np.abs(data) if data.dtype.kind == "c" else data
        data = data.astype(np.float32) if data.dtype.itemsize > 4 else data
    if isinstance(image, nib.Minc1Image) and data.ndim == 4:
        data = np.moveaxis(data, 0, -1)
    affine = np.zeros((4, 4)) if image.affine is None else image.affine.copy()
    oriented, step, unit = True, 0.0, "unknown"
    if isinstance(image, nib.AnalyzeImage):  # NIfTI is one too
        step = float(str(image.header["pixdim"][4]))  # 4.98 in float32 is not 4.98000002
        oriented = path is not None and path.with_suffix(".mat").exists()
    if isinstance(image, nib.Nifti1Pair):
        unit_code = int(image.header["xyzt_units"])
        affine[:3] *= MM_PER_UNIT.get(unit_code & 7, 1)
        unit = TIME_UNITS.get(unit_code & 56, unit)
        oriented = bool(image.header["sform_code"] or image.header["qform_code"])
    if not (np.isfinite(affine).all() and np.linalg.det(affine)):
        affine, oriented = image.header.get_base_affine(), False
    stack = Stack(reshape_to_volumes(name, data), affine, oriented)
    return apply_sidecar(path, stack, step, unit, request, data.size < np.prod(image.shape))
