"""The simulated scanner's motion: displacement fields, and the resampling of tissue through them."""

import numpy as np
from scipy.ndimage import map_coordinates

from dcelib.phantoms.scanner_switches import Switches

DRIFT_DURATION_S = 90.0  # from the bolus's arrival
BREATHING_PERIOD_S = (3.5, 5.5)


def generate_displacement(
    switches: Switches, times_s: np.ndarray, arrival_s: float, rng: np.random.Generator
) -> np.ndarray:
    """(x, y, z, 3, frames) mm. A frame shows at position p the tissue whose reference position is p - d(p).

    The reference position is the mean over the frames before `arrival_s`.
    """
    full_shape = (*switches.shape, 3, len(times_s))
    if not (switches.breathing_mm or switches.drift_mm or switches.rotation_deg):
        return np.broadcast_to(np.float32(0), full_shape)
    x, y, z = np.meshgrid(*[(np.arange(n) + 0.5) * 2 / n - 1 for n in switches.shape], indexing="ij")
    half_extent_mm = np.multiply(switches.shape, switches.voxel_mm) / 2
    in_plane = np.sqrt(1 - switches.through_plane**2)

    # Lujan's (1999) cos^4 waveform, with an irregular period and depth.
    cycles = np.cumsum(np.diff(times_s, prepend=0) / rng.uniform(*BREATHING_PERIOD_S))
    cycles += rng.uniform() + np.cumsum(rng.normal(0, 0.15, len(times_s)))
    breathing = np.cos(np.pi * cycles) ** 4 * rng.uniform(0.85, 1.15, len(times_s))
    breathing -= breathing[times_s < max(arrival_s, times_s[1])].mean()
    angle = np.pi / 2 - 0.4 * x + rng.normal(0, 0.15)  # anterior, and outwards at the sides
    amplitude = switches.breathing_mm * (0.65 + 0.35 * np.sin(np.pi / 2 * np.clip(y / 0.7, -1, 1)))
    amplitude *= 1 - 0.05 * (z + 1)
    direction = [
        in_plane * np.cos(angle),
        in_plane * np.sin(angle),
        np.full(x.shape, -switches.through_plane),
    ]
    breathing_field = np.stack(direction, axis=-1) * amplitude[..., None]

    progress = np.clip((times_s - arrival_s) / DRIFT_DURATION_S, 0, 1)
    heading, rotation = rng.uniform(0, 2 * np.pi), np.deg2rad(switches.rotation_deg)
    translation = [in_plane * np.cos(heading), in_plane * np.sin(heading), switches.through_plane]
    drift_field = np.zeros_like(breathing_field) + switches.drift_mm * np.array(translation)
    rotated = (x * half_extent_mm[0] + 1j * y * half_extent_mm[1]) * (1 - np.exp(-1j * rotation))
    drift_field[..., :2] += np.stack([rotated.real, rotated.imag], axis=-1)

    fields = np.stack([breathing_field, drift_field], axis=-1).astype(np.float32)
    traces = np.stack([breathing, progress**2 * (3 - 2 * progress)]).astype(np.float32)
    return (fields.reshape(-1, 2) @ traces).reshape(full_shape)


def warp_series(padded: np.ndarray, displacement_mm: np.ndarray, voxel_mm: tuple[float, ...]) -> np.ndarray:
    """Resample `padded` (x, y, z + margins, frames) on the slab's grid with cubic splines.

    The margins hold the tissue that moves into the slab.
    """
    shape = displacement_mm.shape[:3]
    margin = (padded.shape[2] - shape[2]) // 2
    warped = np.ascontiguousarray(padded[:, :, margin : margin + shape[2]])
    grid = np.indices(shape).reshape(3, -1).T + np.array([0, 0, margin])
    for frame in range(padded.shape[3]):
        shift = displacement_mm[..., frame].reshape(-1, 3) / voxel_mm
        if shift.any():
            values = map_coordinates(padded[..., frame], (grid - shift).T, mode="mirror")
            warped[..., frame] = values.reshape(shape)
    return warped


def add_ghosts(signal: np.ndarray, frames: np.ndarray, rng: np.random.Generator) -> None:
    """Corrupt `frames` in place, as motion during a readout does: a phase error on some lines of k-space."""
    for frame in frames:
        line_count = signal.shape[1]
        phase = rng.normal(0, 1.0, line_count) * (rng.random(line_count) < 0.5)
        lines = np.fft.fft(signal[..., frame], axis=1) * np.exp(1j * phase)[:, None]
        signal[..., frame] = np.abs(np.fft.ifft(lines, axis=1))
