"""The voxel block of a NIfTI, NRRD or MetaImage file, read in chunks into a single array."""

import bz2
import io
import math
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip

from dcelib._utils.files import DamagedFileError, translate_read_errors
from dcelib.readers.stack import ReadRequest, note_incomplete_frame

CHUNK_BYTES = 1 << 18  # small enough to stay in the processor's cache
MAX_DEFLATE_RATIO = 1032  # of the format, by zlib's documentation


class _ZlibReader(io.RawIOBase):
    """A zlib stream as a file; the standard library has one only for gzip."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._decompressor = stream, zlib.decompressobj(wbits=32 + zlib.MAX_WBITS)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = b""
        while not chunk and not self._decompressor.eof:
            compressed = self._decompressor.unconsumed_tail or self._stream.read(CHUNK_BYTES)
            chunk = self._decompressor.decompress(compressed, len(buffer))
            if not (compressed or chunk):
                raise EOFError
        buffer[: len(chunk)] = chunk
        return len(chunk)


def _open_zstd(stream: Any) -> Any:
    from compression import zstd

    return zstd.open(stream)


# By encoding: the function that wraps a binary file, and the highest possible compression ratio.
DECODERS: dict[str, tuple[Any, float]] = {
    "raw": (lambda stream: stream, 1),
    "gzip": (igzip.open, MAX_DEFLATE_RATIO),  # ISA-L is three times as fast as zlib
    "zlib": (lambda stream: io.BufferedReader(_ZlibReader(stream)), MAX_DEFLATE_RATIO),
    "bzip2": (bz2.open, math.inf),
    "zstd": (_open_zstd, math.inf),
}


def read_voxels(
    path: Path,
    shape: Sequence[int],
    dtype: np.dtype,
    request: ReadRequest,
    *,
    encoding: str = "raw",
    offset: int = 0,
    skip: int = 0,
    scaling: tuple[float, float] = (1, 0),
    is_time_last: bool = True,
) -> np.ndarray:
    """Return the array of `shape`, in Fortran order, that starts `offset` bytes into `path`.

    `skip` counts further bytes after decoding; -1 means that the array ends the file. `scaling` is a slope
    and an intercept. The result keeps the stored type, or is float32 if that is scaled, complex or wider.
    A series that lacks part of its last frame is returned without that frame.
    """
    shape = [int(length) for length in shape]
    count, (open_decoder, max_ratio) = math.prod(shape), DECODERS[encoding]
    can_truncate = request.purpose == "series" and is_time_last and len(shape) == 4 and shape[3] > 2
    min_count = count - math.prod(shape[:3]) * can_truncate
    is_scaled = scaling != (1, 0)
    # Labels such as 2**24 + 1 are not exact in float32.
    is_wide = dtype.itemsize > 4 and not (request.purpose == "map" and dtype.kind in "iu")
    result_type = np.float32 if is_scaled or is_wide or dtype.char == "e" else dtype.newbyteorder("=")
    with translate_read_errors(path), ExitStack() as context:
        file_size = path.stat().st_size
        if min_count * dtype.itemsize > file_size * max_ratio:
            raise DamagedFileError(path)
        data = np.empty(count, result_type)
        stream = context.enter_context(path.open("rb"))
        stream.seek(offset if skip >= 0 else file_size - count * dtype.itemsize)
        stream = context.enter_context(open_decoder(stream))
        if skip > 0:
            stream.seek(skip, io.SEEK_CUR)
        read_count = 0
        for part in np.array_split(data, 1 + count * dtype.itemsize // CHUNK_BYTES):
            chunk = stream.read(part.size * dtype.itemsize)
            stored = np.frombuffer(chunk, dtype, len(chunk) // dtype.itemsize)
            stored = np.abs(stored) if dtype.kind == "c" else stored
            part[: stored.size] = stored * scaling[0] + scaling[1] if is_scaled else stored
            read_count += stored.size
        stream.read(1)  # reaching the end makes a decoder verify its checksum
    if read_count < min_count:
        raise DamagedFileError(path)
    if read_count < count:
        note_incomplete_frame(request.note, shape[3] - 1)
    return data.reshape(shape, order="F")[..., : shape[-1] - (read_count < count)]
