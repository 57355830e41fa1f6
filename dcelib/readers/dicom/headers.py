"""DICOM files as a list of slices. Only the tags named here are read, and none of them names the patient."""

import io
import math
import re
import struct
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.datadict import tag_for_keyword
from pydicom.filereader import read_partial

from dcelib._utils.files import DamagedFileError, translate_read_errors
from dcelib.errors import InputError
from dcelib.readers.selection import parse_image_types
from dcelib.readers.stack import check_size
from dcelib.readers.timing import parse_time_of_day

DICOM_SUFFIXES = (".dcm", ".ima")
PREAMBLE_SIZE = 128
# Without a preamble a file starts with a tag of group 2 or 8, and then a VR or a short length.
FIRST_ELEMENT = re.compile(rb"[\x02\x08]\0[\0-\x20]\0([A-Z]{2}|[^\0]\0\0\0)")
MR_IMAGES = (uid.MRImageStorage, uid.EnhancedMRImageStorage, uid.LegacyConvertedEnhancedMRImageStorage)
PLAIN_SYNTAXES = ("", uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
# Where frame times are found, most trusted first: None for a time of day, else seconds per unit.
CLOCKS = {
    "FrameAcquisitionDateTime": None,
    "FrameReferenceDateTime": None,
    "AcquisitionTime": None,
    "AcquisitionDateTime": None,
    "TemporalPositionTimeOffset": 1.0,
    "PhilipsDynamicTime": 1.0,
    "TriggerTime": 1e-3,
    "SeriesTime": None,
    "ContentTime": None,
}
PRIVATE_TAGS = {"PhilipsScaleSlope": 0x2005100E, "PhilipsDynamicTime": 0x200510A0, "GEImageKind": 0x0043102F}
BINARY_TYPES = {
    "PhilipsScaleSlope": "f",
    "PhilipsDynamicTime": "f",
    "GEImageKind": "h",
    "TemporalPositionIndex": "I",
    "TemporalPositionTimeOffset": "d",
    "EffectiveEchoTime": "d",
    "RealWorldValueSlope": "d",
    "RealWorldValueIntercept": "d",
} | dict.fromkeys(
    ["Rows", "Columns", "SamplesPerPixel", "BitsAllocated", "BitsStored", "PixelRepresentation"], "H"
)
TEXT_KEYWORDS = """Modality Manufacturer SOPClassUID StudyInstanceUID SeriesInstanceUID SOPInstanceUID
    SeriesNumber SeriesDescription ImageType FrameType ComplexImageComponent ImagePositionPatient
    ImageOrientationPatient PixelSpacing SliceThickness SpacingBetweenSlices NumberOfFrames RescaleSlope
    RescaleIntercept FlipAngle RepetitionTime EchoTime TemporalPositionIdentifier AcquisitionNumber
    InstanceNumber MagneticFieldStrength ContrastBolusAgent ContrastBolusVolume ContrastBolusStartTime
    ContrastBolusIngredient PatientWeight ScanningSequence ScanOptions MRAcquisitionType EchoPulseSequence
    EchoPlanarPulseSequence SpectrallySelectedSuppression SteadyStatePulseSequence SaturationRecovery
    FrameOfReferenceUID"""
KEYWORDS = {
    PRIVATE_TAGS.get(name) or tag_for_keyword(name): name
    for name in [*TEXT_KEYWORDS.split(), *CLOCKS, *BINARY_TYPES]
}
PIXEL_DATA, FLOAT_PIXEL_DATA, SHARED_GROUPS, PER_FRAME_GROUPS = 0x7FE00010, 0x7FE00008, 0x52009229, 0x52009230
HEADER_TAGS: list[Any] = [*KEYWORDS, PIXEL_DATA, FLOAT_PIXEL_DATA, SHARED_GROUPS, PER_FRAME_GROUPS]
GE_IMAGE_KINDS = {1: "PHASE", 2: "REAL", 3: "IMAGINARY"}


class PixelBlock(NamedTuple):
    """Where a file holds its pixels. `offset` is None unless they can be read without a decoder."""

    file: Path
    offset: int | None
    dtype: np.dtype
    bits_stored: int
    shape: tuple[int, int]  # rows, columns
    frame_count: int  # those present in full, which are fewer than stated in a truncated file


class Slice(NamedTuple):
    """A classic file, a frame of an enhanced file or a tile of a mosaic. Unknown numbers are NaN."""

    block: PixelBlock
    frame: int
    corner: tuple[int, int]  # row and column of a mosaic's tile
    fields: dict[str, Any]  # by keyword, as text or numbers
    series: int
    image_types: frozenset[str]
    size: tuple[int, int]  # columns, rows
    plane: tuple[float, ...]  # the step along a row and that along a column, in LPS mm
    position: tuple[float, ...]
    thickness: float
    slope: float
    intercept: float
    gain: float  # Philips's factor from floating-point to displayed value; 1 where there is none
    flip: float
    tr_ms: float
    echo_ms: float
    clocks: tuple[float, ...]  # seconds, in the order of CLOCKS
    counters: tuple[float, ...]  # temporal position, acquisition number and instance number


def is_dicom(file: Path) -> bool:
    """Return whether `file` is DICOM, by its content, since such files have any name."""
    with translate_read_errors(file), file.open("rb", buffering=0) as stream:
        head = stream.read(PREAMBLE_SIZE + 4)
    if head[PREAMBLE_SIZE:] == b"DICM" or head.startswith(b"DICM"):
        return True
    suffix = file.suffix.lower()
    headers = map(file.with_suffix, (".hdr", ".mhd", ".nhdr"))
    if suffix in (".img", ".raw", ".rec") and any(map(Path.exists, headers)):
        return False
    is_truncated = suffix in DICOM_SUFFIXES and not head[:PREAMBLE_SIZE].strip(b"\0")
    return is_truncated or bool(FIRST_ELEMENT.match(head))


def open_dicom(file: Path) -> BinaryIO:
    """Open `file` for pydicom, which cannot skip a "DICM" prefix that has no preamble."""
    stream = file.open("rb")
    if stream.peek(4).startswith(b"DICM"):
        with stream:
            return io.BytesIO(bytes(PREAMBLE_SIZE) + stream.read())
    return stream


def read_dataset(file: Path, **options: Any) -> Dataset:
    """Return the dataset in `file`, with a transfer syntax even where the file states none."""
    with translate_read_errors(file, "a DICOM file"), open_dicom(file) as stream:
        dataset = dcmread(stream, force=True, **options)
    is_implicit, _ = dataset.original_encoding
    default = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
    dataset.file_meta.setdefault("TransferSyntaxUID", default)
    return dataset


def read_slices(file: Path) -> list[Slice]:
    """Return the MR images in `file`: none for an index, a report, a segmentation or a screenshot."""
    with translate_read_errors(file, "a DICOM file"), open_dicom(file) as stream:
        dataset = read_partial(stream, defer_size=1024, force=True, specific_tags=HEADER_TAGS)
        file_size = stream.seek(0, io.SEEK_END)
        common = _parse_fields(dataset)
        pixel_tag = FLOAT_PIXEL_DATA if FLOAT_PIXEL_DATA in dataset else PIXEL_DATA
        if (pixels := dataset.get_item(pixel_tag, keep_deferred=True)) is None:
            sop_class = dataset.file_meta.get("MediaStorageSOPClassUID") or common.get("SOPClassUID")
            is_marked_dicom = dataset.preamble or file.suffix.lower() in DICOM_SUFFIXES
            if sop_class in MR_IMAGES or (not sop_class and is_marked_dicom):
                raise DamagedFileError(file)
            return []
        if common.get("Modality", "MR") not in ("MR", "OT") or common.get("SamplesPerPixel", 1) != 1:
            return []
        frames = [common]
        if SHARED_GROUPS in dataset or PER_FRAME_GROUPS in dataset:
            stream.seek(0)  # the sequences were deferred
            dataset = read_partial(
                stream, lambda tag, *_: tag >= FLOAT_PIXEL_DATA, force=True, specific_tags=HEADER_TAGS
            )
            shared, per_frame = (
                (tag in dataset and dataset[tag].value) or [Dataset()]
                for tag in (SHARED_GROUPS, PER_FRAME_GROUPS)
            )
            common |= _parse_functional_groups(shared[0])
            frames = [common | _parse_functional_groups(groups) for groups in per_frame]
        if not all("ImagePositionPatient" in each and "ImageOrientationPatient" in each for each in frames):
            return []
        if len(frames) != int(common.get("NumberOfFrames", 1)):
            raise InputError(f"{file} does not state where each of its images lies. Convert it to NIfTI.")
        block = _locate_pixels(file, file_size, dataset.file_meta, pixels, common, len(frames))
    try:
        slices = [_create_slice(block, frame, fields) for frame, fields in enumerate(frames)]
    except ValueError:  # a decimal string that holds no number, or too few
        raise DamagedFileError(file) from None
    return _split_mosaic(slices[0]) if "MOSAIC" in slices[0].image_types else slices


def _locate_pixels(
    file: Path, file_size: int, meta: Dataset, pixels: Any, fields: dict[str, Any], frame_count: int
) -> PixelBlock:
    shape, bit_count = (fields.get("Rows", 0), fields.get("Columns", 0)), fields.get("BitsAllocated", 0)
    check_size(file, shape)
    element = meta.get_item(0x00020010)
    syntax = element.value if element else b""
    syntax = syntax.decode("latin-1").strip("\0 ") if isinstance(syntax, bytes) else syntax
    is_plain = syntax in PLAIN_SYNTAXES and bit_count in (8, 16, 32)
    kind = "f" if pixels.tag == FLOAT_PIXEL_DATA else "i" if fields.get("PixelRepresentation") else "u"
    dtype = np.dtype(f"<{kind}{bit_count // 8}" if is_plain else "u2")
    if is_plain:
        frame_count = min(pixels.length, file_size - pixels.value_tell) // (math.prod(shape) * dtype.itemsize)
    offset = pixels.value_tell if is_plain else None
    return PixelBlock(file, offset, dtype, fields.get("BitsStored", bit_count), shape, frame_count)


def _parse_fields(dataset: Dataset) -> dict[str, Any]:
    """Parse the raw bytes: pydicom's conversion is several times slower, and its warnings quote values."""
    fields = {}
    for element in dataset.values():
        if (name := KEYWORDS.get(int(element.tag))) and isinstance(value := element.value, bytes):
            if code := BINARY_TYPES.get(name):
                if len(value) == struct.calcsize(code):
                    (fields[name],) = struct.unpack("><"[element.is_little_endian] + code, value)  # type: ignore[union-attr]
            elif text := value.decode("latin-1").strip("\0 "):
                fields[name] = text
    return fields


def _parse_functional_groups(groups: Dataset) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for group in reversed(list(groups)):  # Philips's private copy comes first, so that the standard ones win
        if group.VR == "SQ" and group.value:
            fields |= _parse_fields(group.value[0])
    return fields


@lru_cache(1024)
def _parse_plane(orientation: str, spacing: str) -> tuple[float, ...]:
    row_spacing, column_spacing = map(float, spacing.split("\\"))
    cosines = np.array(orientation.split("\\"), float).reshape(2, 3)
    steps = cosines * [[column_spacing], [row_spacing]]
    if not np.linalg.norm(np.cross(*steps)) > 0:
        raise ValueError("degenerate image plane")
    return tuple(steps.ravel().tolist())


@lru_cache(1024)
def _parse_clock(name: str, text: str) -> float:
    if unit := CLOCKS[name]:
        return float(text) * unit
    return parse_time_of_day(re.split("[-+]", text[8 * ("Date" in name) :])[0])


def _create_slice(block: PixelBlock, frame: int, fields: dict[str, Any]) -> Slice:
    get = fields.get
    image_type = get("FrameType") or get("ImageType", "")
    ge_kind = GE_IMAGE_KINDS.get(get("GEImageKind", 0), "") if get("Manufacturer", "")[:2] == "GE" else ""
    x, y, z = map(float, fields["ImagePositionPatient"].split("\\"))
    scale = "RealWorldValue" if get("SOPClassUID") == uid.ParametricMapStorage else "Rescale"
    slope = float(get(f"{scale}Slope", 1)) or 1
    if "PixelSpacing" not in fields:
        raise InputError(f"{block.file} states no PixelSpacing. Export it again.")
    return Slice(
        block,
        frame,
        (0, 0),
        fields,
        series=int(float(get("SeriesNumber", 0))),
        image_types=parse_image_types(image_type, get("ComplexImageComponent", ""), ge_kind),
        size=block.shape[::-1],
        plane=_parse_plane(fields["ImageOrientationPatient"], fields["PixelSpacing"]),
        position=(x, y, z),
        thickness=float(get("SliceThickness", 1)) or 1,
        slope=slope,
        intercept=float(get(f"{scale}Intercept", 0)),
        gain=slope * get("PhilipsScaleSlope", 0) or 1,
        flip=float(get("FlipAngle", "nan")),
        tr_ms=float(get("RepetitionTime", "nan")),
        echo_ms=float(get("EffectiveEchoTime") or get("EchoTime", 0)),
        clocks=tuple([_parse_clock(name, fields[name]) if name in fields else math.nan for name in CLOCKS]),
        counters=(
            float(get("TemporalPositionIndex") or get("TemporalPositionIdentifier", 0)),
            float(get("AcquisitionNumber", 0)),
            float(get("InstanceNumber", 0)),
        ),
    )


def _split_mosaic(mosaic: Slice) -> list[Slice]:
    """Return the tiles of a Siemens mosaic, whose stated position is that of a slice as large as it."""
    from nibabel.nicom import csareader

    file = mosaic.block.file
    dataset = read_dataset(file, stop_before_pixels=True)
    with translate_read_errors(file, "a Siemens mosaic"):
        csa = csareader.get_csa_header(dataset)
        count, normal = csa and csareader.get_n_mosaic(csa), csa and csareader.get_slice_normal(csa)
        if not count and (element := dataset.get(0x0019100A)):  # NumberOfImagesInMosaic
            value = element.value
            count = int.from_bytes(value, "little") if isinstance(value, bytes) else int(value)
        spacing = float(mosaic.fields.get("SpacingBetweenSlices", mosaic.thickness))
    side = math.ceil(math.sqrt(count or 0))
    if not 0 < side <= min(mosaic.size):
        raise InputError(
            f"{file} is a Siemens mosaic without its private tags, so its number of slices is unknown. "
            "Export it with them."
        )
    steps = np.reshape(mosaic.plane, (2, 3))
    normal = np.cross(*steps) if normal is None else np.asarray(normal)
    column_count, row_count = (length // side for length in mosaic.size)
    origin = mosaic.position + np.subtract(mosaic.size, (column_count, row_count)) / 2 @ steps
    return [
        mosaic._replace(
            corner=(tile // side * row_count, tile % side * column_count),
            size=(column_count, row_count),
            position=tuple(origin + tile * spacing * normal / np.linalg.norm(normal)),
        )
        for tile in range(count or 0)
    ]
