"""The compiled loops: interpolation at displaced positions, and sums over blocks of voxels.

Volumes are C-contiguous float32. `offsets` is (3, *volume.shape), in voxels along each axis.
"""

from typing import Any

import numpy as np

from dcelib._utils.parallel import helper, kernel
from dcelib.voxels.simd import LANES, fill, load, store

SPLINE_PADDING = 2  # coefficients beyond each face that a cubic B-spline reads
# The kernel is the cubic B-spline plus this multiple of its second derivative. Averaged over the offsets, it
# then preserves the variance of white noise, of which the B-spline keeps 88% per axis.
SPLINE_SHARPNESS = 1 / 20
MOMENT_COUNT = 19
THIN_SLAB_SIZE = 4


@helper
def _compute_spline_weights(t: Any) -> tuple:
    """The weights of the four coefficients around a position `t` beyond the second."""
    s = 1 - t
    first, last = s * s * s * (1 / 6), t * t * t * (1 / 6)
    second = 2 / 3 - t * t + 3 * last + SPLINE_SHARPNESS * (3 * t - 2)
    first, last = first + SPLINE_SHARPNESS * s, last + SPLINE_SHARPNESS * t
    return first, second, 1 - first - second - last, last


@helper
def _interpolate_cubic(values: np.ndarray, start: int, strides: tuple, u: Any, v: Any, w: Any) -> Any:
    weights_a, weights_b = _compute_spline_weights(u), _compute_spline_weights(v)
    w0, w1, w2, w3 = _compute_spline_weights(w)
    total = fill(0)
    for p in range(4):
        for q in range(4):
            row = start + p * strides[0] + q * strides[1]
            along_c = w0 * load(values, row) + w1 * load(values, row + 1)
            along_c += w2 * load(values, row + 2) + w3 * load(values, row + 3)
            total += weights_a[p] * weights_b[q] * along_c
    return total


@helper
def _interpolate_plane(values: np.ndarray, start: int, stride: int, v: Any, w: Any) -> Any:
    low, high = load(values, start), load(values, start + stride)
    low += w * (load(values, start + 1) - low)
    high += w * (load(values, start + stride + 1) - high)
    return low + v * (high - low)


@kernel
def _interpolate_rows(
    values: np.ndarray,
    is_cubic: bool,
    offsets: np.ndarray,
    margin: float,
    output: np.ndarray,
    outside: np.ndarray,
    scratch: np.ndarray,
    starts: np.ndarray,
) -> None:
    """In a smooth field, neighbours in a row read neighbouring samples, so they share vector loads."""
    shape, row_size, width = output.shape, output.shape[2], scratch.shape[1]
    padding, reach = (SPLINE_PADDING, np.float32(margin)) if is_cubic else (0, np.float32(0))
    strides = (shape[1] + 2 * padding) * (row_size + 2 * padding), row_size + 2 * padding, 1
    for a in range(shape[0]):
        for b in range(shape[1]):
            for c in range(row_size):
                starts[c], outside[a, b, c] = (padding // 2) * (strides[0] + strides[1] + 1) - c, False
            for axis in range(3):
                origin, slope = np.float32((a, b, 0)[axis]), np.float32(axis == 2)
                last, stride = np.float32(shape[axis] - 1), np.int32(strides[axis])
                for c in range(row_size):
                    position = origin + slope * np.float32(np.int32(c)) + offsets[axis, a, b, c]
                    clamped = position if position > -reach else -reach
                    clamped = clamped if clamped < last + reach else last + reach
                    lower = np.floor(clamped)
                    scratch[axis, c] = clamped - lower
                    starts[c] += np.int32(lower) * stride
                    outside[a, b, c] |= (position < -np.float32(margin)) | (
                        position > last + np.float32(margin)
                    )
            c = 0
            while c < row_size:
                start = starts[c] + c
                u, v, w = load(scratch, c), load(scratch, width + c), load(scratch, 2 * width + c)
                if is_cubic:
                    result = _interpolate_cubic(values, start, strides, u, v, w)
                else:
                    low = _interpolate_plane(values, start, strides[1], v, w)
                    result = low + u * (
                        _interpolate_plane(values, start + strides[0], strides[1], v, w) - low
                    )
                store(scratch, 3 * width + c, result)
                # Lanes that needed other samples are computed again.
                first, stop = c, min(c + LANES, row_size)
                while c < stop and starts[c] == starts[first]:
                    c += 1
            for c in range(row_size):
                output[a, b, c] = scratch[3, c]


def interpolate_volume(
    volume: np.ndarray, offsets: np.ndarray, margin: float, output: np.ndarray
) -> np.ndarray:
    """Fill `output` from the finite `volume`, and return where it lies over `margin` beyond the samples.

    A `volume` of the same shape is interpolated linearly, and is constant beyond its faces. One that is
    padded by SPLINE_PADDING holds spline coefficients.
    """
    # Vector loads and neighbours of zero weight read beyond the last sample.
    values = np.concat([volume.ravel(), np.zeros(volume[0].size + volume.shape[2] + LANES + 1, np.float32)])
    outside, row_size = np.empty(output.shape, bool), output.shape[2]
    buffers = np.zeros((4, row_size + LANES), np.float32), np.empty(row_size, np.int32)
    _interpolate_rows(values, volume.shape != output.shape, offsets, margin, output, outside, *buffers)
    return outside


@helper
def _get_neighbours(index: int, size: int) -> tuple[np.uintp, np.uintp, np.float32]:
    """The indices of a central difference, and its scale.

    A one-sided difference correlates with the blur of interpolation, which biases the displacement. So the
    faces count only in a slab that has few other slices.
    """
    below, above = max(index - 1, 0), min(index + 1, size - 1)
    face_scale = 1 if size <= THIN_SLAB_SIZE else 0
    return np.uintp(below), np.uintp(above), np.float32(0.5 if above - below == 2 else face_scale)


@kernel
def sum_block_moments(
    images: np.ndarray, missing: np.ndarray, targets: np.ndarray, moments: np.ndarray
) -> None:
    """Fill `moments` (images, *block counts, MOMENT_COUNT) with sums over the voxels that are not `missing`.

    With f the image, r its target and g the target's gradient per voxel, the sums are those of
    1, ff, fr, rr, fg (3), rg (3) the upper triangle of gg (6), and g times the image's gradient (3).
    """
    count, size_a, size_b, size_c = images.shape
    _, blocks_a, blocks_b, blocks_c, _ = moments.shape
    for n in range(count):
        image, target = images[n], targets[n]
        for i in range(blocks_a):
            for j in range(blocks_b):
                for k in range(blocks_c):
                    start, stop = k * size_c // blocks_c, (k + 1) * size_c // blocks_c
                    total = ff = fr = rr = fa = fb = fc = ra = rb = rc = np.float32(0)
                    aa = ab = ac = bb = bc = cc = xa = xb = xc = np.float32(0)
                    for a in range(i * size_a // blocks_a, (i + 1) * size_a // blocks_a):
                        a0, a1, scale_a = _get_neighbours(a, size_a)
                        for b in range(j * size_b // blocks_b, (j + 1) * size_b // blocks_b):
                            b0, b1, scale_b = _get_neighbours(b, size_b)
                            ua, ub = np.uintp(a), np.uintp(b)
                            for c in range(start, stop):
                                uc = np.uintp(c)
                                f, r = image[ua, ub, uc], target[ua, ub, uc]
                                if missing[n, ua, ub, uc]:
                                    continue
                                c0, c1, scale_c = _get_neighbours(c, size_c)
                                ga = scale_a * (target[a1, ub, uc] - target[a0, ub, uc])
                                gb = scale_b * (target[ua, b1, uc] - target[ua, b0, uc])
                                gc = scale_c * (target[ua, ub, c1] - target[ua, ub, c0])
                                xa += ga * scale_a * (image[a1, ub, uc] - image[a0, ub, uc])
                                xb += gb * scale_b * (image[ua, b1, uc] - image[ua, b0, uc])
                                xc += gc * scale_c * (image[ua, ub, c1] - image[ua, ub, c0])
                                total += np.float32(1)
                                ff, fr, rr = ff + f * f, fr + f * r, rr + r * r
                                fa, fb, fc = fa + f * ga, fb + f * gb, fc + f * gc
                                ra, rb, rc = ra + r * ga, rb + r * gb, rc + r * gc
                                aa, ab, ac = aa + ga * ga, ab + ga * gb, ac + ga * gc
                                bb, bc, cc = bb + gb * gb, bc + gb * gc, cc + gc * gc
                    sums = (total, ff, fr, rr, fa, fb, fc, ra, rb, rc, aa, ab, ac, bb, bc, cc, xa, xb, xc)
                    for index in range(MOMENT_COUNT):
                        moments[n, i, j, k, index] = sums[index]
