"""A whole scan with known answers: a few abdominal slices, stored as a scanner would store them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import binary_erosion, gaussian_filter
from scipy.special import expit

from dcelib.kinetics import basis
from dcelib.population import STANDARD_DOSE, parker
from dcelib.relaxometry import spgr
from dcelib.settings import ASSUMED
from dcelib.study import Study

__all__ = ["RODENT", "tumour_phantom"]

BASELINE_SIGNAL = 400.0  # of tissue with unit proton density; leaves int16 room for any enhancement
FINE_STEP_S = 0.25  # tissue curves are integrated at this step, whatever the frames

# Ellipses (centre x, centre y, half-width, half-height) in a field of view from -1 to 1, painted in
# order, then proton density, Ktrans (1/min), kep (1/min), vp and delay (s). +x is right, +y anterior.
ORGANS = [
    ((0.0, 0.0, 0.92, 0.80), 1.7, 0.01, 0.2, 0.002, 6.0),  # fat
    ((0.0, 0.0, 0.83, 0.70), 0.9, 0.03, 0.3, 0.005, 6.0),  # muscle
    ((0.0, 0.07, 0.74, 0.54), 1.3, 0.015, 0.2, 0.003, 6.0),  # fat around the organs
    ((-0.48, -0.22, 0.16, 0.19), 1.0, 1.2, 2.5, 0.15, 2.0),  # kidney: bright and early, like an artery
    ((-0.40, -0.19, 0.07, 0.07), 1.3, 0.015, 0.2, 0.003, 6.0),  # its hilum
    ((0.0, -0.40, 0.16, 0.17), 0.35, 0.0, 0.2, 0.0, 0.0),  # vertebral cortex
    ((0.0, -0.40, 0.12, 0.12), 1.1, 0.04, 0.4, 0.005, 6.0),  # marrow
    ((-0.36, 0.33, 0.17, 0.15), 0.9, 0.15, 0.9, 0.02, 4.0),  # bowel wall
    ((-0.36, 0.33, 0.11, 0.09), 0.0, 0.0, 0.2, 0.0, 0.0),  # gas
]
TUMOUR = (0.36, 0.21, 0.29, 0.33)
ARTERY, VEIN = (-0.13, -0.08), (0.17, -0.17)
VEIN_RADIUS, VEIN_DELAY_S, VEIN_TRANSIT_S = 0.07, 7.0, 7.0


def rodent_bolus(elapsed_s: np.ndarray) -> np.ndarray:
    """A made-up rodent blood curve (mM at the standard dose): a 2 s rise, one brief pass, quick clearance."""
    elapsed = np.maximum(elapsed_s, 0)
    return -np.expm1(-((elapsed / 2) ** 2)) * (2.5 * np.exp(-elapsed / 7) + 0.9 * np.exp(-elapsed / 300))


def infused(
    bolus: Callable[[np.ndarray], np.ndarray], duration_s: float
) -> Callable[[np.ndarray], np.ndarray]:
    """`bolus` with its dose spread evenly over `duration_s`."""
    return lambda elapsed_s: bolus(elapsed_s[:, None] - np.linspace(0, duration_s, 60)).mean(axis=1)


RODENT: dict[str, Any] = {
    "bolus": rodent_bolus,
    "frame_time": 1.0,
    "frames": 180,
    "arrival_s": 15.0,
    "delay_s": 1.0,
    "voxel_mm": (0.6, 0.6, 1.5),
    "artery_radius": 1.8,
}


def tumour_phantom(
    seed: int = 0,
    *,
    shape: tuple[int, int, int] = (72, 60, 8),
    voxel_mm: tuple[float, float, float] = (3.5, 3.5, 6.0),
    frames: int = 75,
    frame_time: float = 4.0,
    flip: float = 25.0,
    tr_ms: float = 4.0,
    snr: float = 25.0,
    ktrans: tuple[float, float] = (0.5, 0.08),
    kep: tuple[float, float] = (1.5, 0.25),
    delay_s: float = 3.0,
    bolus: Callable[[np.ndarray], np.ndarray] = parker,
    arrival_s: float = 30.0,
    dose: float = ASSUMED["dose"],
    artery: bool = True,
    artery_radius: float = 2.6,
    inflow: float = 0.0,
    coil: float = 1.0,
    subject: int = 0,
) -> Study:
    """Simulate air, organs, an artery, a late vein and a tumour as noisy spoiled gradient-echo signal.

    ``tumour_phantom(**RODENT)`` is a fast small-animal protocol.

    Parameters
    ----------
    seed, subject
        `subject` selects the tumour's shape and texture, and `seed` all that differs between two visits.
    shape, voxel_mm, frames, frame_time, flip, tr_ms
        The protocol, with `frame_time` in s and `flip` in degrees.
    snr
        Of tissue before contrast.
    ktrans, kep, delay_s
        1/min, of the tumour's rim and core, which the bolus reaches `delay_s` after the artery.
    bolus, arrival_s, dose
        `bolus` gives blood mM at the standard dose for seconds since `arrival_s`. `dose` is in mmol/kg.
    artery, artery_radius
        False omits both vessels. The radius is in voxels, and 0 omits the artery alone.
    inflow
        The rise of the artery's relaxation rate (1/s) where it enters the slab; zero in the last quarter.
    coil
        The brightness of the right edge over that of the left.

    Returns
    -------
    Study
        int16 signal. Its `truth` holds ktrans, kep, plasma (frames,), delay_s, arrival_s, local (x, y, z, 3;
        zero outside the tumour), artery_fraction (x, y, z), and the masks artery and vein.

    Examples
    --------
    >>> tumour_phantom(shape=(36, 30, 3), frames=20).signal.shape
    (36, 30, 3, 20)
    """
    rng = np.random.default_rng(seed)
    times = np.arange(frames) * frame_time
    oversampling = int(np.ceil(frame_time / FINE_STEP_S))
    fine = np.linspace(0, times[-1], (frames - 1) * oversampling + 1)
    blood = bolus(fine - arrival_s) * dose / STANDARD_DOSE
    plasma = blood / (1 - ASSUMED["haematocrit"])

    def compute_basis(rates: Any, delay: float) -> np.ndarray:
        return basis(plasma, fine, rates, delay)[:, ::oversampling]

    def compute_signal(mm: Any, t1: Any = ASSUMED["t1"]) -> np.ndarray:
        gain = BASELINE_SIGNAL / spgr(ASSUMED["t1"], flip, tr_ms)
        return gain * spgr(1 / (1 / t1 + ASSUMED["relaxivity"] * mm), flip, tr_ms)

    x, y, z = np.meshgrid(*[(np.arange(n) + 0.5) * 2 / n - 1 for n in shape], indexing="ij")
    signal = np.zeros((*shape, frames), np.float32)
    for ellipse, density, transfer, rate, vp, delay in ORGANS:
        inside = compute_elliptical_radius(x, y, ellipse) * (1 + 0.04 * z**2) < 1
        signal[inside] = density * compute_signal(np.array([transfer, vp]) @ compute_basis(rate, delay))
    solid = signal[..., 0] > 0

    subject_rng = np.random.default_rng(subject)
    radius, fractions = generate_tumour(
        np.hypot(compute_elliptical_radius(x, y, TUMOUR), 0.7 * z),
        lambda scale: generate_texture(subject_rng, shape, scale * np.array(shape) * [1, 1, 2]),
    )
    tumour = radius < 1
    local = fractions * tumour[..., None] * [*ktrans, 1.0]
    signal[tumour] = compute_signal(local[tumour] @ compute_basis(kep, delay_s))

    def add_vessel(
        centre: tuple[float, float], radii: np.ndarray, mm: np.ndarray, inflow_rate: float = 0.0
    ) -> np.ndarray:
        # Vessels run a little obliquely, so that every slice cuts their edges differently.
        offset = rng.uniform(-0.5, 0.5, 2)
        distance = np.hypot(
            (x - centre[0] - 0.02 * z) * shape[0] / 2 + offset[0], (y - centre[1]) * shape[1] / 2 + offset[1]
        )
        near = distance < radii.max() + 0.5
        coverage = np.clip(radii - distance[near, None] + 0.5, 0, 1)
        # Blood and its surroundings exchange no water, so their signals mix, not their concentrations.
        rate = 1 / ASSUMED["blood_t1"] + inflow_rate * np.clip(-z[near, None] + 0.5, 0, None) ** 2 / 2.25
        signal[near] += coverage * (1.1 * compute_signal(mm, 1 / rate) - signal[near])
        fraction = np.zeros(shape)
        fraction[near] = coverage.mean(axis=1)
        return fraction

    in_artery = in_vein = np.zeros(shape)
    if artery:
        venous = compute_basis(60 / VEIN_TRANSIT_S, VEIN_DELAY_S)[0] * 60 / VEIN_TRANSIT_S
        vein_radii = np.full(frames, VEIN_RADIUS * shape[0] / 2)
        in_vein = add_vessel(VEIN, vein_radii, venous * (1 - ASSUMED["haematocrit"]))
        # Each frame catches the heartbeat at a random phase.
        pulse = 1 + 0.1 * np.sin(rng.uniform(0, 2 * np.pi, frames))
        if artery_radius:
            in_artery = add_vessel(ARTERY, artery_radius * pulse, blood[::oversampling], inflow)

    # Motion throws bright signal into dim voxels at the skin and around gas for one frame. That is
    # close to the most that their baseline allows, so it converts to a huge concentration.
    surface = np.argwhere(solid & ~binary_erosion(solid, np.ones((3, 3, 1))))
    for voxel in rng.choice(surface, max(1, len(surface) // 50), replace=False):
        curve = signal[tuple(voxel)]
        curve *= rng.uniform(0.1, 0.5)
        curve[rng.integers(frames // 8, frames)] = (
            curve[0] / BASELINE_SIGNAL * compute_signal(rng.uniform(10, 80))
        )

    signal *= coil ** (x[..., None] / 2)
    stored = add_rician_noise(signal, BASELINE_SIGNAL / snr, rng).round().clip(max=np.iinfo(np.int16).max)
    return Study(
        signal=stored.astype(np.int16, order="F"),
        affine=create_centred_affine(shape, voxel_mm),
        times_s=times,
        stated={"tr_ms": tr_ms, "flip": flip},
        sources=dict.fromkeys(["times_s", "tr_ms", "flip"], "the phantom"),
        tumour=tumour,
        truth={
            "ktrans": np.array(ktrans),
            "kep": np.array(kep),
            "plasma": plasma[::oversampling],
            "delay_s": delay_s,
            "arrival_s": arrival_s,
            "local": local,
            "artery_fraction": in_artery,
            "artery": in_artery >= 0.5,
            "vein": in_vein >= 0.5,
        },
    )


def compute_elliptical_radius(x: np.ndarray, y: np.ndarray, ellipse: tuple[float, ...]) -> np.ndarray:
    """Distance from the centre of `ellipse`, normalised to 1 on its boundary."""
    return np.hypot((x - ellipse[0]) / ellipse[2], (y - ellipse[1]) / ellipse[3])


def generate_texture(rng: np.random.Generator, shape: tuple[int, ...], sigma: ArrayLike) -> np.ndarray:
    """A Gaussian random field of unit SD, smoothed by `sigma` voxels."""
    field = gaussian_filter(rng.standard_normal(shape), sigma, mode="wrap")
    return field / field.std()


def generate_tumour(
    radius: np.ndarray, get_texture: Callable[[float], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """A lobed version of the normalised `radius`, and the (x, y, z, 3) fractions of rim, core and plasma.

    `get_texture(scale)` returns a random field smoothed by `scale` times the field of view.
    """
    radius = radius * (1 + 0.05 * get_texture(0.05))
    rim = np.clip(1.3 * expit((radius - 0.72) / 0.08 + 0.9 * get_texture(0.02)) - 0.15, 0, 1)
    plasma = np.clip((0.02 + 0.03 * rim) * (1 + 1.2 * get_texture(0.015)), 0, 0.2)
    return radius, np.stack([rim * (1 - plasma), (1 - rim) * (1 - plasma), plasma], axis=-1)


def create_centred_affine(shape: tuple[int, ...], voxel_mm: tuple[float, ...]) -> np.ndarray:
    """The axis-aligned affine whose origin is the centre of the grid."""
    affine = np.diag([*voxel_mm, 1.0])
    affine[:3, 3] = -(np.array(shape) - 1) / 2 * voxel_mm
    return affine


def add_rician_noise(signal: np.ndarray, noise_sd: float, rng: np.random.Generator) -> np.ndarray:
    """The magnitude of `signal` plus complex Gaussian noise of `noise_sd` in each channel."""
    real, imaginary = rng.standard_normal((2, *signal.shape), np.float32) * np.float32(noise_sd)
    return np.hypot(signal + real, imaginary)
