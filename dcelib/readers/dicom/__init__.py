"""DICOM: MR images, segmentations and structure sets."""
