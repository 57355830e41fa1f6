"""A simulated scanner: each effect that degrades a real scan is a switch, and the truth is known."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.ndimage import shift as shift_image
from scipy.signal import lfilter
from scipy.special import chndtr, gammainc, gammaln, xlogy

from dcelib.phantoms import scan
from dcelib.phantoms.scanner_motion import add_ghosts, generate_displacement, warp_series
from dcelib.phantoms.scanner_switches import SCENARIOS, Switches
from dcelib.population import parker
from dcelib.relaxometry import spgr
from dcelib.study import FlipSeries, Study

__all__ = ["SCENARIOS", "Switches", "simulate_scan"]

# The study states these. They are also the truth, unless a switch says otherwise.
NOMINAL = {"relaxivity": 4.5, "haematocrit": 0.42, "dose": 0.1, "t1": 1.4, "blood_t1": 1.66}
FIELD_STRENGTH_T = 3.0
# Approximate T1 at 3 T in seconds, in the order of `scan.ORGANS`.
ORGAN_T1_S = (0.38, 1.41, 0.38, 1.3, 0.38, 1.0, 0.59, 1.2, 1.0)
MUSCLE_INDEX = 1
BLOOD_DENSITY = 1.1
VEIN_PULSE_RATIO = 4.0  # venous blood is this many times slower, so it receives more pulses
FINE_STEP_S = 0.1
RATE_GRID = np.geomspace(0.03, 8, 160)  # 1/min; a voxel's curve is interpolated between these rates
MARGIN_SLICES = 3  # simulated on each side of the slab
CEILING_12_BIT = 4095
REFERENCE_STEP_S = 4.0  # the true maps are fitted at this step, so that they do not depend on the protocol


def simulate_scan(seed: int = 0, **switches: Any) -> Study:
    """Simulate a spoiled gradient-echo series of a body with a tumour, an artery and a vein.

    Parameters
    ----------
    seed : int
        Selects anatomy, kinetics, bolus, motion and noise. A switch changes none of the other draws.
    **switches
        Fields of `Switches`. `SCENARIOS` holds named combinations.

    Returns
    -------
    Study
        int16 signal, with the tumour's mask and the nominal acquisition values. Its `truth` holds:

        - ``ktrans``, ``kep``: (2,) 1/min, the tumour's rim and core; ``delay_s``, ``arrival_s``
        - ``local``: (x, y, z, 3) local Ktrans of rim and core, then vp; zero outside the tumour
        - ``maps``: ``ktrans``, ``kep``, ``ve`` and ``vp``, each (x, y, z) and NaN outside the tumour. These
          are the extended Tofts parameters closest to the noise-free curve at 4 s, which mixes two tissues
        - ``concentration``: (tumour voxels, frames) mM, without noise or motion
        - ``plasma``: (frames,) mM; ``fine_times_s``, ``fine_plasma``: the same curve every 0.1 s
        - ``artery``, ``vein``, ``muscle``: masks; ``artery_fraction``, ``vein_fraction``: (x, y, z)
        - ``t1_s``, ``b1``: (x, y, z)
        - ``displacement_mm``: (x, y, z, 3, frames). A frame shows at p the tissue whose mean position before
          contrast is p - displacement. All other values describe that position
        - ``corrupted_frames``: indices; ``switches``

    Examples
    --------
    >>> study = simulate_scan(3, **SCENARIOS["inflow"], snr=40)
    >>> study.signal.shape
    (64, 56, 10, 75)
    """
    options = Switches(**switches)
    subject = seed if options.subject is None else options.subject
    anatomy = _generate_anatomy(options, np.random.default_rng([subject, 0]))
    bolus_rng, motion_rng, pulse_rng, ghost_rng, noise_rng = np.random.default_rng([seed, 1]).spawn(5)
    timeline = _generate_timeline(options, bolus_rng)
    times_s, slab = timeline.times_s, np.s_[:, :, MARGIN_SLICES:-MARGIN_SLICES]
    x = np.linspace(-1, 1, options.shape[0])[:, None, None]
    b1 = np.broadcast_to(options.b1 + options.b1_gradient * x / 2, anatomy.tumour.shape)
    displacement_mm = generate_displacement(options, times_s, timeline.arrival_s, motion_rng)

    signal = warp_series(_render_tissue(options, anatomy, timeline, b1), displacement_mm, options.voxel_mm)
    vessels = _render_vessels(signal, options, anatomy, timeline, b1[slab], displacement_mm, pulse_rng)
    after_arrival = np.flatnonzero(times_s > timeline.arrival_s)
    corrupted_frames = np.sort(ghost_rng.choice(after_arrival, options.corrupted_frames, replace=False))
    add_ghosts(signal, corrupted_frames, ghost_rng)

    # The receiver is fixed to the scanner, so its shading does not move with the tissue.
    sensitivity = (options.coil ** (x / 2))[..., None].astype(np.float32)
    signal *= sensitivity
    baseline = float(spgr(NOMINAL["t1"], options.flip, options.tr_ms))
    gain, ceiling = scan.BASELINE_SIGNAL / baseline, np.iinfo(np.int16).max
    if options.clipping:
        gain, ceiling = CEILING_12_BIT / (options.clipping * float(signal.max())), CEILING_12_BIT

    def digitise_signal(values: np.ndarray) -> np.ndarray:
        noisy = scan.add_rician_noise(values * gain, gain * baseline / options.snr, noise_rng)
        return noisy.round().clip(max=ceiling).astype(np.int16, order="F")

    stored, vfa = digitise_signal(signal), None
    if options.vfa_flips:
        flips = np.array(options.vfa_flips, float)
        images = sum(
            (tissue.fraction * tissue.density)[..., None]
            * spgr(tissue.t1_s[..., None], b1[..., None] * flips, options.tr_ms)
            for tissue in anatomy.tissues
        )
        vfa = FlipSeries(digitise_signal(np.asarray(images)[slab] * sensitivity), flips)

    tumour = anatomy.tumour[slab] & (sum(vessels.values()) < 0.001)
    padded_tumour = np.pad(tumour, [(0, 0), (0, 0), (MARGIN_SLICES, MARGIN_SLICES)])
    fractions = np.stack([tissue.fraction[slab] for tissue in anatomy.tissues])
    stated = NOMINAL | {"tr_ms": options.tr_ms, "flip": options.flip, "field_strength": FIELD_STRENGTH_T}
    return Study(
        signal=stored,
        affine=scan.create_centred_affine(options.shape, options.voxel_mm),
        times_s=times_s,
        stated=stated,
        sources=dict.fromkeys(["times_s", *stated], "the phantom"),
        tumour=tumour,
        vfa=vfa,
        truth={
            "ktrans": anatomy.ktrans,
            "kep": anatomy.kep,
            "delay_s": anatomy.tissues[-1].delay_s,
            "arrival_s": timeline.arrival_s,
            "local": anatomy.local[slab] * tumour[..., None],
            "maps": _fit_reference_maps(anatomy.tissues[-1], padded_tumour, timeline),
            "concentration": _compute_concentration(anatomy.tissues[-1], padded_tumour, timeline),
            "plasma": np.interp(times_s, timeline.fine_times_s, timeline.fine_plasma),
            "fine_times_s": timeline.fine_times_s,
            "fine_plasma": timeline.fine_plasma,
            **{name: fraction >= 0.5 for name, fraction in vessels.items()},
            **{f"{name}_fraction": fraction for name, fraction in vessels.items()},
            "muscle": fractions[MUSCLE_INDEX] > 0.999,
            "t1_s": np.choose(fractions.argmax(axis=0), [tissue.t1_s[slab] for tissue in anatomy.tissues]),
            "b1": b1[slab],
            "displacement_mm": displacement_mm,
            "corrupted_frames": corrupted_frames,
            "switches": options,
        },
    )


@dataclass(frozen=True)
class _Timeline:
    times_s: np.ndarray  # (frames,)
    window_s: np.ndarray  # offsets from a frame's time that it averages
    arrival_s: float
    fine_times_s: np.ndarray
    fine_plasma: np.ndarray
    fine_uptake: np.ndarray  # (RATE_GRID, fine) mM min: plasma convolved with each exponential

    def sample_curves(self, fine_curves: np.ndarray, delay_s: float = 0.0) -> np.ndarray:
        """(..., frames, window): the delayed values within each frame's acquisition."""
        spline = make_interp_spline(self.fine_times_s, fine_curves, k=1, axis=-1)
        return spline(self.times_s[:, None] + self.window_s - delay_s)


@dataclass(frozen=True)
class _Tissue:
    """Arrays are (x, y, z + margins)."""

    fraction: np.ndarray
    density: np.ndarray
    t1_s: np.ndarray
    components: list[tuple[np.ndarray, np.ndarray]]  # (Ktrans, kep) in 1/min
    vp: np.ndarray
    delay_s: float


@dataclass(frozen=True)
class _Anatomy:
    tissues: list[_Tissue]  # the tumour is last
    tumour: np.ndarray
    local: np.ndarray
    ktrans: np.ndarray
    kep: np.ndarray
    vessel_centres: np.ndarray  # (artery and vein, z, 2) voxel coordinates
    vein_delay_s: float
    vein_transit_s: float


def _generate_bolus(rng: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
    """One person's blood curve: gamma-variate first and second passes over a biexponential tail.

    The means are of the order of Parker's and Georgiou's curves; the form is neither's.
    """
    area, tail = np.array([48.0, 1.0]) * np.exp(rng.normal(0, [0.2, 0.15]))  # mM s; a factor
    order, mean_s, recirculation_s = rng.uniform([4, 9, 13], [8, 14, 20])
    mixing_s, clearance_s = np.array([110, 1100]) * np.exp(rng.normal(0, 0.25, 2))

    def compute_gamma_density(elapsed: np.ndarray, shape: float, mean: float) -> np.ndarray:
        scaled = elapsed * shape / mean
        return np.exp(xlogy(shape - 1, scaled) - scaled - gammaln(shape)) * shape / mean

    def compute_blood(elapsed_s: np.ndarray) -> np.ndarray:
        elapsed, second_s = np.maximum(elapsed_s, 0), mean_s + recirculation_s
        passes = compute_gamma_density(elapsed, order, mean_s)
        passes += 0.22 * compute_gamma_density(elapsed, 3 * order, second_s)
        decay = 0.5 * np.exp(-elapsed / mixing_s) + 0.62 * np.exp(-elapsed / clearance_s)
        return area * passes + tail * decay * gammainc(order, elapsed * order / second_s)

    return compute_blood


def _convolve_exponential(fine_curve: np.ndarray, rate_per_min: float) -> np.ndarray:
    """The trapezoidal convolution in mM min, independent of the library's own convolution."""
    step = FINE_STEP_S / 60
    decay = np.exp(-rate_per_min * step)
    return lfilter([step / 2, decay * step / 2], [1, -decay], fine_curve)


def _generate_timeline(options: Switches, rng: np.random.Generator) -> _Timeline:
    phase, bolus = rng.uniform(), _generate_bolus(rng)
    arrival_s = options.arrival_s
    if arrival_s is None:
        arrival_s = max(28, 2.5 * options.frame_time) + phase * options.frame_time
    if options.bolus != "individual":
        bolus = parker if options.bolus == "parker" else options.bolus
    if options.injection_s:
        bolus = scan.infused(bolus, options.injection_s)
    times_s = np.arange(round(options.duration_s / options.frame_time)) * float(options.frame_time)
    since_pause = times_s - arrival_s - options.pause_start_s
    times_s = times_s[(since_pause <= 0) | (since_pause >= options.pause_s)]
    width_s = options.temporal_blur * options.frame_time
    node_count = int(width_s) + 1
    window_s = ((np.arange(node_count) + 0.5) / node_count - 0.5) * width_s

    start_s = min(0, arrival_s - options.test_bolus_lead_s * bool(options.test_bolus)) - 30 - width_s
    fine_times_s = np.arange(start_s, times_s[-1] + width_s + 30, FINE_STEP_S)
    blood = bolus(fine_times_s - arrival_s)
    if options.test_bolus:
        blood = blood + options.test_bolus * bolus(fine_times_s - arrival_s + options.test_bolus_lead_s)
    plasma = blood * options.dose_ratio / (1 - NOMINAL["haematocrit"])
    uptake = np.stack([_convolve_exponential(plasma, rate) for rate in RATE_GRID])
    return _Timeline(times_s, window_s, float(arrival_s), fine_times_s, plasma, uptake)


def _generate_anatomy(options: Switches, rng: np.random.Generator) -> _Anatomy:
    size, voxel_mm = np.array(options.shape), np.array(options.voxel_mm)
    shape = (*options.shape[:2], options.shape[2] + 2 * MARGIN_SLICES)
    shift = np.array(options.offset_mm) / voxel_mm
    axes = [(np.arange(n) - (n - 1) / 2 - offset) * 2 / m for n, m, offset in zip(shape, size, shift)]
    x, y, z = np.meshgrid(*axes, indexing="ij")

    def get_texture(scale: float) -> np.ndarray:
        # Isotropic in mm, then averaged over the voxel (a box has an SD of 0.29 of its width).
        sigma = np.hypot(scale * size[0] * voxel_mm[0] / voxel_mm, 0.29)
        field = scan.generate_texture(rng, shape, sigma)
        return shift_image(field, shift, mode="grid-wrap") if shift.any() else field

    def compute_coverage(radius: np.ndarray, ellipse: tuple[float, ...], dilation: float = 0) -> np.ndarray:
        """The fraction of each voxel inside `radius` = 1, after dilation by `dilation` voxels."""
        radius_voxels = np.sqrt(ellipse[2] * ellipse[3] * size[0] * size[1]) / 2
        return np.clip((1 - radius) * radius_voxels + 0.5 + dilation, 0, 1)

    tissues: list[_Tissue] = []

    def add_tissue(tissue: _Tissue) -> None:
        for earlier in tissues:
            earlier.fraction[...] *= 1 - tissue.fraction
        tissues.append(tissue)

    density, perfusion, washout = (np.exp(options.texture * get_texture(s)) for s in (0.02, 0.03, 0.03))
    body_scale = rng.uniform(0.94, 1.02, 2)
    # Nested ellipses (kidney and hilum, cortex and marrow, bowel and gas) move together.
    group_offsets = np.vstack([np.zeros((3, 2)), np.repeat(rng.uniform(-0.03, 0.03, (3, 2)), 2, axis=0)])
    group_tilts = np.vstack([np.zeros((3, 2)), np.repeat(rng.uniform(-0.05, 0.05, (3, 2)), 2, axis=0)])
    for organ, t1_s, offset, tilt in zip(scan.ORGANS, ORGAN_T1_S, group_offsets, group_tilts, strict=True):
        ellipse, proton_density, organ_ktrans, organ_kep, vp, delay_s = organ
        u, v = x / body_scale[0] - offset[0] - tilt[0] * z, y / body_scale[1] - offset[1] - tilt[1] * z
        radius = scan.compute_elliptical_radius(u, v, ellipse) * (1 + 0.04 * z**2)
        transfer_scale, volume_scale = np.exp(rng.normal(0, [0.2, 0.15]))
        rate = organ_kep * transfer_scale / volume_scale * washout * perfusion
        add_tissue(
            _Tissue(
                compute_coverage(radius, ellipse),
                proton_density * density,
                np.full(shape, t1_s),
                [(organ_ktrans * transfer_scale * perfusion, rate)],
                vp * perfusion,
                delay_s + rng.uniform(-1, 1),
            )
        )

    kep = rng.uniform([1.0, 0.18], [2.0, 0.35], 2)
    ktrans = kep * rng.uniform([0.22, 0.25], [0.38, 0.45], 2)  # ve of rim and core
    kep = kep if options.kep is None else np.array(options.kep, float)
    ktrans = ktrans if options.ktrans is None else np.array(options.ktrans, float)
    ellipse = tuple(scan.TUMOUR + rng.uniform([-0.06, -0.03, -0.04, -0.05], [0, 0.03, 0.01, 0], 4))
    radius = np.hypot(scan.compute_elliptical_radius(x, y, ellipse), z / rng.uniform(0.85, 1.1))
    radius, fractions = scan.generate_tumour(radius / options.tumour_scale, get_texture)
    local = fractions * np.append(ktrans, 1.0)
    components = [(local[..., j], np.full(shape, kep[j])) for j in range(2)]
    rim = fractions[..., 0] / fractions[..., :2].sum(axis=-1)
    if options.continuum:
        rate = kep[1] * (kep[0] / kep[1]) ** rim * washout
        components = [((local[..., :2] / kep).sum(axis=-1) * rate, rate)]
    t1_s = NOMINAL["t1"] * options.t1_ratio * np.exp(options.t1_spread * get_texture(0.03))
    # The mask holds the voxels that the tumour fills; its partial-volume layer lies outside.
    coverage = compute_coverage(radius, ellipse, dilation=0.5)
    add_tissue(_Tissue(coverage, density, t1_s, components, local[..., 2], rng.uniform(1, 5)))

    # Vessels are oblique, so that each slice cuts the voxel grid differently.
    positions = np.add([scan.ARTERY, scan.VEIN], [[-0.02, 0], [0.05, -0.1]])
    positions += rng.uniform(-0.02, 0.02, (2, 2))
    slab_z = axes[2][MARGIN_SLICES:-MARGIN_SLICES, None]
    centres = positions[:, None] + rng.uniform(-0.03, 0.03, (2, 1, 2)) * slab_z
    centres = centres * size[:2] / 2 + (size[:2] - 1) / 2 + shift[:2]
    return _Anatomy(tissues, radius < 1, local, ktrans, kep, centres, *rng.uniform(5, 10, 2))


def _compute_signal(mm: np.ndarray, t1_s: Any, flip: Any, tr_ms: float, pulses: Any = np.inf) -> np.ndarray:
    """The signal for M0 = 1 of spins that have received `pulses` pulses since equilibrium."""
    angle = np.deg2rad(flip, dtype=np.float32)
    recovery = -np.expm1((1 / t1_s + NOMINAL["relaxivity"] * mm) * (-tr_ms / 1000))
    retained = (1 - recovery) * np.cos(angle)
    steady_state = recovery / (1 - retained)
    if np.isfinite(pulses).any():
        return np.sin(angle) * (steady_state + (1 - steady_state) * retained**pulses)
    return np.sin(angle) * steady_state


def _compute_concentration(tissue: _Tissue, mask: np.ndarray, timeline: _Timeline) -> np.ndarray:
    """(voxels of `mask`, frames) mM. Signal is nearly linear in it, so the blur is applied here."""
    uptake, plasma = (
        timeline.sample_curves(curves, tissue.delay_s).mean(axis=-1).astype(np.float32)
        for curves in (timeline.fine_uptake, timeline.fine_plasma)
    )
    mm = _select_column(tissue.vp, mask) * plasma
    for ktrans, kep in tissue.components:
        position = np.interp(np.log(kep[mask]), np.log(RATE_GRID), np.arange(len(RATE_GRID)))
        index = np.minimum(position.astype(int), len(RATE_GRID) - 2)
        weight = (position - index)[:, None].astype(np.float32)
        mm += _select_column(ktrans, mask) * ((1 - weight) * uptake[index] + weight * uptake[index + 1])
    return mm


def _select_column(volume: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return volume[mask, None].astype(np.float32)


def _render_tissue(options: Switches, anatomy: _Anatomy, timeline: _Timeline, b1: np.ndarray) -> np.ndarray:
    """(x, y, z + margins, frames): the signal without vessels."""
    signal = np.zeros((*b1.shape, len(timeline.times_s)), np.float32)
    for tissue in anatomy.tissues:
        mask = tissue.fraction > 0
        mm = _compute_concentration(tissue, mask, timeline)
        t1_s, flip = _select_column(tissue.t1_s, mask), _select_column(b1, mask) * options.flip
        # Tissues that share a voxel exchange no water, so their signals add.
        weight = _select_column(tissue.fraction * tissue.density, mask)
        signal[mask] += weight * _compute_signal(mm, t1_s, flip, options.tr_ms)
    return signal


def _render_vessels(
    signal: np.ndarray,
    options: Switches,
    anatomy: _Anatomy,
    timeline: _Timeline,
    b1: np.ndarray,
    displacement_mm: np.ndarray,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Add the vessels to `signal` in place, and return the fraction of each voxel that each one fills.

    They are drawn at their displaced positions: interpolation would smear a vessel as narrow as a voxel.
    """
    blood = timeline.fine_plasma * (1 - NOMINAL["haematocrit"])
    washout = 60 / anatomy.vein_transit_s
    venous = timeline.sample_curves(washout * _convolve_exponential(blood, washout), anatomy.vein_delay_s)
    pulse = 1 + options.pulsation * np.sin(rng.uniform(0, 2 * np.pi, len(timeline.times_s)))
    # Arterial blood enters at the last slice, and venous blood at the first.
    depth = np.linspace(0.4, -0.4, options.shape[2])
    vessels: dict[str, tuple[Any, ...]] = {
        "artery": (options.artery_width / 2, pulse, timeline.sample_curves(blood), 1 + depth),
        "vein": (options.vein_width / 2, 1.0, venous, VEIN_PULSE_RATIO * (1 - depth)),
    }
    grid = np.moveaxis(np.indices(options.shape)[:2], 0, -1)
    in_plane_mm = np.array(options.voxel_mm[:2])[:, None]
    reach = (options.breathing_mm + options.drift_mm) / in_plane_mm.min() + options.rotation_deg / 5
    reach += 1.5 * options.point_spread
    fractions = {}
    for (name, (radius, pulse, mm, pulse_ratio)), centre in zip(vessels.items(), anatomy.vessel_centres):
        fractions[name] = np.zeros(options.shape)
        if not radius:
            continue
        near = np.linalg.norm(grid - centre, axis=-1) < radius * np.max(pulse) + reach
        offset = (grid - centre)[near][..., None]
        displaced = offset - displacement_mm[near][:, :2] / in_plane_mm
        fractions[name][near], coverage = (
            _compute_disc_coverage(np.linalg.norm(vectors, axis=1) / scale, radius, options.point_spread)
            for vectors, scale in [(offset[..., 0], 1.0), (displaced, pulse)]
        )
        pulses = options.inflow_pulses * pulse_ratio[np.nonzero(near)[2], None, None]
        t1_s, flip = NOMINAL["blood_t1"] * options.blood_t1_ratio, options.flip * b1[near, None, None]
        lumen = BLOOD_DENSITY * _compute_signal(mm, t1_s, flip, options.tr_ms, pulses).mean(axis=-1)
        signal[near] += coverage * (lumen - signal[near])
    return fractions


def _compute_disc_coverage(distance: np.ndarray, radius: float, point_spread: float) -> np.ndarray:
    """A disc convolved with a Gaussian of FWHM `point_spread`, at `distance` from its centre (all voxels)."""
    sigma = point_spread / np.sqrt(8 * np.log(2))
    knots = np.linspace(0, radius + 4 * sigma, 200)
    return np.interp(distance, knots, chndtr((radius / sigma) ** 2, 2, (knots / sigma) ** 2), right=0)


def _fit_reference_maps(tissue: _Tissue, mask: np.ndarray, timeline: _Timeline) -> dict[str, np.ndarray]:
    """The extended Tofts parameters closest to each noise-free curve, by exhaustive search."""
    times_s = np.arange(0, timeline.times_s[-1] + FINE_STEP_S, REFERENCE_STEP_S)
    timeline = replace(timeline, times_s=times_s, window_s=np.zeros(1))
    concentration = _compute_concentration(tissue, mask, timeline)
    tumour = mask[:, :, MARGIN_SLICES:-MARGIN_SLICES]
    rates = np.array([kep for _, kep in tissue.components])
    log_rates = np.linspace(np.log(0.8 * rates.min()), np.log(1.1 * rates.max()), 600)
    best = np.full((4, len(concentration)), -np.inf)  # explained sum of squares, Ktrans, kep, vp
    for delay_s in tissue.delay_s + np.arange(-5, 2) * 0.25:
        uptake, plasma = (
            timeline.sample_curves(curves, delay_s).mean(axis=-1)
            for curves in (timeline.fine_uptake, timeline.fine_plasma)
        )
        uptake = make_interp_spline(np.log(RATE_GRID), uptake)(log_rates)
        plasma_norm = plasma @ plasma
        overlap, plasma_weight = uptake @ plasma / plasma_norm, concentration @ plasma / plasma_norm
        orthogonal = uptake - overlap[:, None] * plasma
        norms = np.linalg.norm(orthogonal, axis=1)
        projections = concentration @ (orthogonal / norms[:, None]).T
        index, projection = projections.argmax(axis=1), projections.max(axis=1)
        ktrans = projection / norms[index]
        explained = projection**2 + plasma_weight**2 * plasma_norm
        fit = [explained, ktrans, np.exp(log_rates[index]), plasma_weight - ktrans * overlap[index]]
        best = np.where(explained > best[0], fit, best)
    maps = {name: np.full(tumour.shape, np.nan) for name in ("ktrans", "kep", "vp")}
    for volume, values in zip(maps.values(), best[1:]):
        volume[tumour] = values
    return maps | {"ve": maps["ktrans"] / maps["kep"]}
