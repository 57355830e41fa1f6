"""DICOM Parametric Maps and a Segmentation, in the source's study and frame of reference."""

import warnings
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from dcelib import __version__, readers
from dcelib.errors import InputError
from dcelib.figures.images import value_range
from dcelib.results import Result
from dcelib.study import Geometry
from dcelib.voxels import Map

FIRST_SERIES_NUMBER = 9000  # clear of the scanner's own
PRIVATE_SCHEME = "99DCELIB"  # for quantities that DICOM has no code for
QUANTITIES = {
    "ktrans": codes.DCM.Ktrans,
    "kep": codes.DCM.Kep,
    "ve": codes.DCM.Ve,
    "vp": codes.DCM.Vp,
    "iauc60": codes.DCM.IAUC60,
    "t1": codes.DCM.T1,
    "fp": Code("Fp", PRIVATE_SCHEME, "Plasma flow"),
    "ps": Code("PS", PRIVATE_SCHEME, "Permeability-surface area product"),
    "delay": Code("Ta", PRIVATE_SCHEME, "Arterial delay time"),
    "early_enhancement": Code("EE", PRIVATE_SCHEME, "Early enhancement"),
    "late_enhancement": Code("LE", PRIVATE_SCHEME, "Late enhancement"),
    "ser": Code("SER", PRIVATE_SCHEME, "Signal enhancement ratio"),
}
UCUM_UNITS = {"1/min": "/min", "fraction": "1", "": "1", "mM min": "mmol/l.min"}
# Attributes that may be empty. Anonymisers delete them, and highdicom requires them.
TYPE_2_KEYWORDS = (
    "PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate",
    "StudyTime", "ReferringPhysicianName",
)  # fmt: skip


def write_export(result: Result, output_directory: Path, source: str | Path | None = None) -> None:
    """Write `NAME.dcm` for each quantitative map and `rois.dcm`, with the identifiers of `source`."""
    with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote identifiers
        images = _read_source_images(result, source or result.settings.paths().get("series"))
        names = [name for name in QUANTITIES if name in result.maps]
        datasets = {
            name: _build_parametric_map(result.maps[name], QUANTITIES[name], result.geometry, images, number)
            for number, name in enumerate(names, FIRST_SERIES_NUMBER + 1)
        }
        if result.rois:
            datasets["rois"] = _build_segmentation(result, images)
        for name, dataset in datasets.items():
            if name != "rois":  # a Parametric Map of an unnamed body part requires it, empty if unknown
                dataset.Laterality = images[0].get("Laterality")
            dataset.save_as(output_directory / f"{name}.dcm")


def _read_source_images(result: Result, path: str | Path | None) -> list[Dataset]:
    """Return the headers of the first frame, once the scan is known to be the one that was analysed."""
    if path is None or not Path(path).exists():
        raise InputError(
            "A DICOM export takes the patient and study from the DICOM scan that was analysed, which was not "
            "found. Give its path.",
            "source",
        )
    study, images = readers.read_source_datasets(path, result.settings.series_number)
    is_same_grid = study.shape == result.geometry.shape and np.allclose(
        study.affine, result.geometry.affine, atol=0.01
    )
    if not is_same_grid or result.checksums.get("last_frame") not in (None, study.compute_frame_checksum()):
        raise InputError(
            f"{path} is not the scan that this result was computed from. Give that scan.", "source"
        )
    for image in images:
        for keyword in TYPE_2_KEYWORDS:
            image.setdefault(keyword, None)
        image.setdefault("FrameOfReferenceUID", generate_uid(entropy_srcs=[image.StudyInstanceUID]))
        image.decode()  # in its own character set, before UTF-8 replaces that for the ROIs' names
        image.SpecificCharacterSet = "ISO_IR 192"
    return images


def _build_parametric_map(
    image: Map, quantity: Code, geometry: Geometry, sources: list[Dataset], series_number: int
) -> Dataset:
    finite = image.values[np.isfinite(image.values)]
    low, high = value_range(finite)
    unit = UCUM_UNITS.get(image.unit, image.unit)
    mapping = hd.pm.RealWorldValueMapping(
        lut_label=quantity.meaning if len(quantity.meaning) <= 16 else quantity.value,
        lut_explanation=quantity.meaning,
        unit=Code(unit, "UCUM", "no units" if unit == "1" else unit),
        value_range=(float(finite.min(initial=0)), float(finite.max(initial=high))),
        slope=1.0,
        intercept=0.0,
        quantity_definition=quantity,
    )
    dataset = hd.pm.ParametricMap(
        sources,
        _to_volume(image.values.astype(np.float32).T, geometry),
        contains_recognizable_visual_features=False,
        real_world_value_mappings=[mapping],
        voi_lut_transformations=[
            hd.VOILUTTransformation((low + high) / 2, high - low, voi_lut_function="LINEAR_EXACT")
        ],
        **_describe_series(series_number, f"dcelib {quantity.meaning}"),
    )
    dataset.FloatPixelPaddingValue = dataset.FloatPixelPaddingRangeLimit = np.nan  # voxels without a fit
    return dataset


def _build_segmentation(result: Result, sources: list[Dataset]) -> Dataset:
    # SEG numbers its segments from 1 without gaps, so each label goes in the description.
    descriptions = []
    for number, roi in enumerate(result.rois, 1):
        description = hd.seg.SegmentDescription(
            number,
            roi.name.replace("\\", "/").encode()[:64].decode(errors="ignore"),
            segmented_property_category=codes.SCT.Tissue,
            segmented_property_type=codes.SCT.Tissue,
            algorithm_type="SEMIAUTOMATIC" if result.seed_voxel else "MANUAL",
            algorithm_identification=hd.AlgorithmIdentificationSequence(
                "dcelib", codes.DCM.NeighborhoodAnalysis, __version__
            )
            if result.seed_voxel
            else None,
        )
        description.SegmentDescription = f"Label {roi.label}"
        descriptions.append(description)
    masks = np.stack([roi.to_mask(result.geometry.shape).T for roi in result.rois], axis=-1)
    volume = _to_volume(masks, result.geometry, {"SegmentNumber": list(range(1, len(descriptions) + 1))})
    series = _describe_series(FIRST_SERIES_NUMBER, "dcelib ROIs")
    return hd.seg.Segmentation(sources, volume, "BINARY", descriptions, **series)


def _to_volume(array: np.ndarray, geometry: Geometry, channels: dict[Any, Any] | None = None) -> hd.Volume:
    """Position `array` (slices, rows, columns, ...) in the patient."""
    affine = geometry.affine[:, [2, 1, 0, 3]]
    # Rounded positions in headers leave the axes slightly oblique, which highdicom refuses.
    left, _, right = np.linalg.svd(affine[:3, :3] / geometry.voxel_mm[::-1])
    affine[:3, :3] = left @ right * geometry.voxel_mm[::-1]
    return hd.Volume(array, affine, "PATIENT", channels=channels, from_reference_convention="RAS")


def _describe_series(number: int, description: str) -> dict[str, Any]:
    return {
        "series_instance_uid": hd.UID(),
        "series_number": number,
        "series_description": description,
        "sop_instance_uid": hd.UID(),
        "instance_number": 1,
        "manufacturer": "dcelib",
        "manufacturer_model_name": "dcelib",
        "software_versions": __version__,
        "device_serial_number": "none",
    }
