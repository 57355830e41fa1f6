"""The pixel values of DICOM slices, decoded and rescaled into one array."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import get_frame
from pydicom.pixels import get_decoder, iter_pixels

from dcelib._utils.files import DamagedFileError, translate_read_errors
from dcelib._utils.progress import show_progress
from dcelib.errors import InputError
from dcelib.readers.dicom.headers import PixelBlock, Slice, open_dicom, read_dataset
from dcelib.readers.selection import group_by


def decode_frames(file: Path, dataset: Dataset, frames: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the stored values (rows, columns) of `frames` of the dataset read from `file`."""
    syntax = dataset.file_meta.TransferSyntaxUID
    with translate_read_errors(file):
        if syntax == uid.JPEGExtended12Bit:
            # pydicom's only decoder of 12-bit JPEG is under the GPL.
            from imagecodecs import jpeg8_decode

            count = int(dataset.get("NumberOfFrames") or 1)
            for frame in frames:
                image = jpeg8_decode(get_frame(dataset.PixelData, frame, number_of_frames=count))
                yield image.reshape(dataset.Rows, dataset.Columns)
        elif get_decoder(syntax).is_available:
            yield from iter_pixels(dataset, indices=frames, raw=True)
        else:
            raise InputError(f"{file} is in {syntax.name}, which is not supported. Export it uncompressed.")


def _read_frames(block: PixelBlock, frames: Sequence[int]) -> Iterator[np.ndarray]:
    if max(frames) >= block.frame_count:
        raise DamagedFileError(block.file)
    if block.offset is None:
        yield from decode_frames(block.file, read_dataset(block.file), frames)
        return
    size = math.prod(block.shape) * block.dtype.itemsize
    unused_bit_count = 0 if block.dtype.kind == "f" else max(8 * block.dtype.itemsize - block.bits_stored, 0)
    with translate_read_errors(block.file), open_dicom(block.file) as stream:
        for frame in frames:
            stream.seek(block.offset + frame * size)
            image = np.frombuffer(stream.read(size), block.dtype).reshape(block.shape)
            # The bits above BitsStored are undefined, and may hold an overlay.
            yield image << unused_bit_count >> unused_bit_count if unused_bit_count else image


def read_pixels(slices: list[Slice], undo_gain: bool) -> np.ndarray:
    """Return `slices` as (slices, rows, columns), in the stored type unless they are scaled.

    With `undo_gain`, Philips's displayed values become the floating-point values that compare between series.
    """
    gains = [image.gain if undo_gain else 1 for image in slices]
    is_scaled = any(image.slope != gain or image.intercept for image, gain in zip(slices, gains))
    column_count, row_count = slices[0].size
    data = np.empty(0)
    with show_progress(None, "Reading DICOM images", len(slices), "image") as progress:
        for members in group_by(range(len(slices)), lambda index: slices[index].block.file):
            by_frame = group_by(members, lambda index: slices[index].frame)
            frames = _read_frames(slices[members[0]].block, [slices[tiles[0]].frame for tiles in by_frame])
            for stored, tiles in zip(frames, by_frame):
                dtype = np.dtype(np.float32) if is_scaled else stored.dtype.newbyteorder("=")
                if not data.size:
                    data = np.empty((len(slices), row_count, column_count), dtype)
                data = data.astype(np.promote_types(data.dtype, dtype), copy=False)
                for index in tiles:
                    image, target = slices[index], data[index]
                    row, column = image.corner
                    target[:] = stored[row : row + row_count, column : column + column_count]
                    if is_scaled:
                        target *= image.slope / gains[index]
                        if image.intercept:
                            target += image.intercept / gains[index]
            progress.update(len(members))
    return data
