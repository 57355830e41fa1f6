"""Synthetic DICOM in the layouts that scanners write, with planted identifiers."""

import copy

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

IDENTIFIERS = {
    "PatientName": "Quibblewick^Zebulon",
    "PatientID": "MRN73914682",
    "PatientBirthDate": "19370419",
    "InstitutionName": "Saint Ondine Infirmary",
    "AccessionNumber": "ACC55501234",
    "StudyDate": "20310627",
    "SeriesDescription": "dyn Quibblewick",
}
STUDY_UID = "1.2.826.0.1.3680043.8.498.7391"
NOON_S = 12 * 3600


def format_time(seconds):
    minutes, rest = divmod(round(seconds * 1e6) % 86_400_000_000, 60_000_000)
    return f"{minutes // 60:02}{minutes % 60:02}{rest / 1e6:09.6f}"


def create_dataset(**tags):
    item = Dataset()
    item.update({name: value for name, value in tags.items() if value is not None})
    return item


def format_decimals(values):
    return [f"{value:.6f}" for value in values]


def create_slices(signal, affine, times_s, vendor="siemens", series=5, start_s=NOON_S, **tags):
    """Classic datasets as [frame][slice], from integers (x, y, z, frames) and a RAS+ affine.

    siemens: AcquisitionTime advances. per_frame: the same, with a series for each frame.
    ge: only TriggerTime advances. philips: only its private time does. untimed: nothing does.
    """
    lps = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)

    def create_slice(frame, z):
        number = series + frame * (vendor == "per_frame")
        advances = vendor in ("siemens", "per_frame")
        image = create_dataset(
            **IDENTIFIERS
            | {
                "SOPClassUID": uid.MRImageStorage,
                "SOPInstanceUID": uid.generate_uid(),
                "StudyInstanceUID": STUDY_UID,
                "SeriesInstanceUID": f"{STUDY_UID}.{number}",
                "SeriesNumber": number,
                "Modality": "MR",
                "Manufacturer": {"ge": "GE MEDICAL SYSTEMS", "philips": "Philips"}.get(vendor, "SIEMENS"),
                "ImageType": ["ORIGINAL", "PRIMARY", "OTHER" if vendor == "ge" else "M"],
                "InstanceNumber": 1 + z + frame * signal.shape[2] * (vendor != "per_frame"),
                "AcquisitionTime": format_time(start_s + times_s[frame] * advances),
                "AcquisitionDate": IDENTIFIERS["StudyDate"],
                "TriggerTime": f"{1000 * times_s[frame]:.3f}" if vendor == "ge" else None,
                "RepetitionTime": 4.5,
                "EchoTime": 1.5,
                "FlipAngle": 15,
                "ImageOrientationPatient": format_decimals((lps[:3, :2] / spacing[:2]).T.ravel()),
                "ImagePositionPatient": format_decimals((lps @ [0, 0, z, 1])[:3]),
                "PixelSpacing": format_decimals(spacing[1::-1]),
                "SliceThickness": f"{spacing[2]:.6f}",
            }
            | tags
        )
        if vendor == "philips":
            get_philips_block(image).add_new(0xA0, "FL", times_s[frame])
        pixels = np.ascontiguousarray(signal[:, :, z, frame].T)
        image.set_pixel_data(pixels, "MONOCHROME2", 16, generate_instance_uid=False)
        return image

    return [[create_slice(frame, z) for z in range(signal.shape[2])] for frame in range(signal.shape[3])]


def get_philips_block(image):
    return image.private_block(0x2005, "Philips MR Imaging DD 001", create=True)


def create_enhanced(frames):
    """One multi-frame dataset from classic ones, in the order given."""
    images = flatten_images(frames)
    combined = copy.deepcopy(images[0])

    def create_groups(image, **members):
        return create_dataset(
            **{
                f"{group}Sequence": [create_dataset(**{name: image.get(name) for name in names.split()})]
                for group, names in members.items()
            }
        )

    shared = {
        "PixelMeasures": "PixelSpacing SliceThickness",
        "PlaneOrientation": "ImageOrientationPatient",
        "MRTimingAndRelatedParameters": "RepetitionTime FlipAngle",
    }
    each = {
        "PlanePosition": "ImagePositionPatient",
        "PixelValueTransformation": "RescaleSlope RescaleIntercept",
    }
    combined.SharedFunctionalGroupsSequence = [create_groups(combined, **shared)]
    combined.PerFrameFunctionalGroupsSequence = [create_groups(image, **each) for image in images]
    for image, group in zip(images, combined.PerFrameFunctionalGroupsSequence):
        timestamp = f"{image.StudyDate}{image.AcquisitionTime}+0100"
        group.FrameContentSequence = [create_dataset(FrameAcquisitionDateTime=timestamp)]
        group.MRImageFrameTypeSequence = [create_dataset(FrameType=image.ImageType)]
    for name in " ".join([*shared.values(), *each.values(), "AcquisitionTime"]).split():
        combined.pop(name, None)
    combined.SOPClassUID = uid.EnhancedMRImageStorage
    combined.NumberOfFrames = len(images)
    combined.PixelData = b"".join(image.PixelData for image in images)
    return combined


def flatten_images(images):
    return (
        [images]
        if isinstance(images, Dataset)
        else [leaf for item in images for leaf in flatten_images(item)]
    )


def save_images(directory, images, syntax=uid.ExplicitVRLittleEndian, seed=0):
    """Write nested lists of datasets under shuffled names without a suffix; returns the files in order."""
    directory.mkdir(parents=True, exist_ok=True)
    images, first = flatten_images(images), len(list(directory.iterdir()))
    files = [directory / f"IM{first + n}" for n in np.random.default_rng(seed).permutation(len(images))]
    for image, file in zip(images, files):
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian if syntax.is_compressed else syntax
        if syntax.is_compressed:
            image.compress(syntax)
        image.save_as(file, enforce_file_format=True)
    return files
