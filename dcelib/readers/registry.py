"""The supported formats, and which of them reads a given file, directory, archive or array."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from nibabel.spatialimages import SpatialImage

from dcelib._utils.files import translate_read_errors, walk_files
from dcelib._utils.validation import validate_array
from dcelib.errors import InputError
from dcelib.folders import MANIFEST_NAME
from dcelib.readers import bruker, metaimage, nifti, nrrd, parrec
from dcelib.readers.archives import extract_archive
from dcelib.readers.selection import MIN_DYNAMIC_VOLUME_COUNT
from dcelib.readers.sidecars import list_sidecars, strip_extensions
from dcelib.readers.stack import ReadRequest, Stack, check_size, get_volume_shape, reshape_to_volumes
from dcelib.readers.volumes import ImageFile, read_volumes

type Source = str | Path | np.ndarray | SpatialImage


class Format(NamedTuple):
    """A format of single images, recognised by its suffixes. To support another, add it to `FORMATS`."""

    name: str
    suffixes: tuple[str, ...]  # of the file that stands for an image in a directory
    read: Callable[[Path, ReadRequest], Stack]
    data_suffixes: tuple[str, ...] = ()  # of files with the same stem that belong to it
    list_data_files: Callable[[Path], list[Path]] = lambda path: []  # those that its header names


FORMATS = (
    Format("NIfTI", (".nii", ".nii.gz", ".nii.bz2", ".nii.zst"), nifti.read_nifti),
    Format("Analyze", (".hdr", ".hdr.gz"), nifti.read_nifti, (".img", ".img.gz", ".mat")),
    Format("NRRD", (".nrrd", ".nhdr"), nrrd.read_nrrd, list_data_files=nrrd.list_data_files),
    Format(
        "MetaImage", (".mha", ".mhd"), metaimage.read_metaimage, list_data_files=metaimage.list_data_files
    ),
    Format("PAR/REC", (".par",), parrec.read_parrec, (".rec",)),
    Format("MGH", (".mgh", ".mgz"), nifti.read_nifti),
    Format("MINC", (".mnc", ".mnc.gz"), nifti.read_nifti),
    Format("AFNI", (".head",), nifti.read_nifti, (".brik", ".brik.gz")),
)
IMAGE_SUFFIXES = tuple(suffix for each in FORMATS for suffix in each.suffixes)
ARCHIVE_SUFFIX = ".zip"
SEGMENTATION_MODALITIES = ("SEG", "RTSTRUCT")
BIDS_FLIP_ENTITY = re.compile(r"_flip-\d+(?=_)")
OUTPUT_MARKERS = (MANIFEST_NAME, ".dcelib-cohort")  # of the directories that dcelib writes
SUPPORTED = f"DICOM, {', '.join(each.name for each in FORMATS)} or ParaVision, or a zip archive of one"


def is_image(path: str | Path) -> bool:
    """Return whether the name is that of an image or an archive. DICOM has no fixed name.

    Examples
    --------
    >>> is_image("scan.nii.gz"), is_image("times.csv")
    (True, False)
    """
    return Path(path).name.lower().endswith((*IMAGE_SUFFIXES, ARCHIVE_SUFFIX))


def name_source(source: Source) -> str:
    """Return the subject of an error message about `source`."""
    return str(source) if isinstance(source, str | Path) else "The array"


def find_format(file: Path) -> Format | None:
    name = file.name.lower()
    matches = (each for each in FORMATS if name.endswith((*each.suffixes, *each.data_suffixes)))
    return None if name.endswith(".mat") else next(matches, None)


def list_input_files(path: str | Path) -> list[Path]:
    """Return every file that reading `path` may open, sorted, without reading a voxel.

    Parameters
    ----------
    path
        A file, whose sidecars and data files are included, or a directory, whose files are listed
        recursively. Hidden files and dcelib's results are skipped.

    Returns
    -------
    list of Path
        Empty if `path` does not exist. Symbolic links are followed, but not resolved.

    Examples
    --------
    >>> for name in ("scan.nii", "scan.json", "other.nii"):
    ...     Path(name).touch()
    >>> [file.name for file in list_input_files("scan.nii")]
    ['scan.json', 'scan.nii']
    """
    path = Path(path)
    if is_directory := path.is_dir():
        files = walk_files(path, OUTPUT_MARKERS)
    else:
        files = [path]
        if image_format := find_format(path):
            for suffix in image_format.data_suffixes and image_format.suffixes + image_format.data_suffixes:
                files += [path.with_name(strip_extensions(path) + each) for each in (suffix, suffix.upper())]
            for file in _list_flip_siblings(path):
                files += [file, *list_sidecars(file)]
    referenced = []
    for file in files if is_directory else [path]:
        if file.name == bruker.IMAGE_NAME:
            referenced += bruker.list_parameter_files(file)
        elif image_format := find_format(file):
            with suppress(InputError):  # reading it reports the cause
                referenced += image_format.list_data_files(file)
    return sorted({file for file in [*files, *referenced] if os.path.isfile(file)}, key=str)  # noqa: PTH113


def _list_flip_siblings(file: Path) -> list[Path]:
    """Return `file` and, if it is part of a BIDS flip-angle collection, the rest of that."""
    if not BIDS_FLIP_ENTITY.search(file.name) or not file.is_file():
        return [file]
    name = BIDS_FLIP_ENTITY.sub("*", file.name)
    return [other for other in file.parent.iterdir() if BIDS_FLIP_ENTITY.sub("*", other.name) == name]


@contextmanager
def open_input(path: Path) -> Iterator[Path]:
    """Yield `path` or, if it is an archive, a temporary directory with its content."""
    with translate_read_errors(path):
        path.stat()
    if path.suffix.lower() != ARCHIVE_SUFFIX or path.is_dir():
        yield path
        return
    with extract_archive(path) as directory:
        root = directory.resolve()
        if not all(file.resolve().is_relative_to(root) for file in list_input_files(directory)):
            raise InputError(f"{path} holds a header that refers to a file outside the archive.")
        yield directory


def read_stack(source: Source, request: ReadRequest) -> Stack:
    """Return the volumes in any supported `source`. An array has no position, and voxels of 1 mm."""
    if isinstance(source, SpatialImage):
        return nifti.convert_image(source, request)
    if not isinstance(source, str | Path):
        array = validate_array("The image", source.view(np.uint8) if source.dtype == bool else source)
        check_size("The array", array.shape)
        return Stack(reshape_to_volumes("The array", array), np.eye(4), False)
    with open_input(Path(source)) as path:
        try:
            if path.is_dir():
                return _read_directory(path, request)
            if request.purpose == "flip_angles" and len(files := _list_flip_siblings(path)) > 1:
                return read_volumes(files, request, cache(_open_file))
            return _read_file(path, request)
        except MemoryError:
            raise InputError(f"{source} does not fit in memory. Crop it, or use a larger machine.") from None


def read_array(path: str | Path) -> np.ndarray:
    """Return the voxels (x, y, z, volumes) of any supported image, on its own grid.

    Examples
    --------
    >>> import nibabel
    >>> nibabel.Nifti1Image(np.ones((8, 8, 2), "u1"), np.diag([1, 1, 4, 1])).to_filename("mask.nii")
    >>> read_array("mask.nii").shape
    (8, 8, 2, 1)
    """
    return read_stack(path, ReadRequest("map")).data


def is_dicom(file: Path) -> bool:
    """Return whether `file` is DICOM, by its content.

    Examples
    --------
    >>> _ = Path("IM0001").write_bytes(bytes(128) + b"DICM")
    >>> is_dicom(Path("IM0001"))
    True
    """
    if file.name.lower().endswith(IMAGE_SUFFIXES):
        return False
    from dcelib.readers.dicom import headers  # other formats need not wait for pydicom's import

    return headers.is_dicom(file)


def is_segmentation(source: Source) -> bool:
    """Return whether `source` is a DICOM SEG or RTSTRUCT file."""
    if not (isinstance(source, str | Path) and Path(source).is_file() and is_dicom(Path(source))):
        return False
    from dcelib.readers.dicom.headers import read_dataset

    with warnings.catch_warnings(action="ignore"):
        header = read_dataset(Path(source), specific_tags=["Modality"])
        return header.get("Modality") in SEGMENTATION_MODALITIES


def _read_dicom(path: Path, files: list[Path], request: ReadRequest) -> Stack:
    from dcelib.readers.dicom.volumes import read_dicom

    return read_dicom(path, files, request)


def _read_file(file: Path, request: ReadRequest) -> Stack:
    if file.name == bruker.IMAGE_NAME:
        return bruker.read_bruker(file, [file], request)
    if is_dicom(file):
        return _read_dicom(file, [file], request)
    if image_format := find_format(file):
        return image_format.read(file, request)
    raise InputError(f"{file} is not in a supported format. Give {SUPPORTED}.")


def _open_file(file: Path) -> ImageFile:
    """Return `file` with its voxels unread. Only nibabel gives a grid without reading them."""
    if (image_format := find_format(file)) and image_format.read is nifti.read_nifti:
        image = nifti.open_image(file)
        grid = get_volume_shape(image.shape), image.affine
        return ImageFile(lambda: grid, partial(nifti.convert_image, image, path=file))

    def read_grid() -> tuple[tuple[int, ...], np.ndarray]:
        stack = _read_file(file, ReadRequest("map"))
        return stack.data.shape, stack.affine

    return ImageFile(read_grid, partial(_read_file, file))


def _read_directory(directory: Path, request: ReadRequest) -> Stack:
    with translate_read_errors(directory):
        top_files = [file for file in directory.iterdir() if not file.name.startswith(".")]
    images = [file for file in top_files if file.name.lower().endswith(IMAGE_SUFFIXES)]
    # A few images may be masks beside a DICOM export. More are a series, and subdirectories do not count.
    has_series = len(images) >= MIN_DYNAMIC_VOLUME_COUNT
    files = list(filter(Path.is_file, top_files)) if has_series else walk_files(directory, OUTPUT_MARKERS)
    if scans := [file for file in files if file.name == bruker.IMAGE_NAME]:
        return bruker.read_bruker(directory, scans, request)
    others = sorted(file for file in files if file.suffix.lower() not in (".json", ".xtr", *IMAGE_SUFFIXES))
    dicom_files = list(filter(is_dicom, others))
    if dicom_files and (not has_series or len(dicom_files) >= len(images)):
        return _read_dicom(directory, dicom_files, request)
    if not images:  # an archive usually has a top directory
        images = [file for file in files if file.name.lower().endswith(IMAGE_SUFFIXES)]
        if len({file.parent for file in images}) > 1:
            raise InputError(f"{directory} holds images in several subdirectories. Give one of them.")
    if not images and any(file.suffix.lower() == ARCHIVE_SUFFIX for file in files):
        raise InputError(f"{directory} holds zip archives and no images. Give one archive, or extract them.")
    if not images:
        raise InputError(f"{directory} holds no images in a supported format. Give {SUPPORTED}.")
    return read_volumes(images, request, cache(_open_file))
