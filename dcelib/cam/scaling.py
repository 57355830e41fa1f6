"""What depends on the input function's height: Ktrans, the plasma volumes, and the bound ve + vp <= 1."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dcelib.cam.result import Compartments
from dcelib.cam.steps import Z_95, fit_nonnegative_weights
from dcelib.errors import Diagnostic, InputError

__all__ = ["apply_scale", "bound_volumes", "diagnose_volumes"]

DOSE_SCALE_SD = 0.2  # between subjects, of the log of the plasma level that a dose gives
MAX_UNBOUNDED_VOLUME = 1.5  # without the bound, noise and extrapolation can exceed 1, but not this
MAX_OVERFULL_FRACTION = 0.02  # of the voxels
_EXCESS_VOLUME = "That ratio is ve, at most 1. The input function may be too low, or the washout too slow."


def apply_scale(
    result: Compartments, plasma_scale: Callable[[np.ndarray], float] | None, scale_sd: float | None
) -> Compartments:
    """Set and state the scale of a blind result, and add the scale's error to the Ktrans intervals."""
    factor, added = 1.0, []
    if result.blind and plasma_scale is None:
        message = (
            "With no input function, the plasma compartment is taken as pure plasma. If it is a fraction of "
            "that, every Ktrans and plasma volume is too high by the same factor; kep is unaffected."
        )
        added.append(Diagnostic("cam_plasma_assumed_pure", message, ("aif",)))
    elif result.blind and plasma_scale is not None:
        factor = float(plasma_scale(result.plasma))
        if not 0 < factor < np.inf:
            raise InputError(
                "The plasma curve estimated from the tumour cannot be scaled to the dose. "
                "Give an input function, or use a population curve.",
                "aif",
            )
        scale_sd = DOSE_SCALE_SD if scale_sd is None else scale_sd
        message = (
            f"With no input function, the plasma curve was multiplied by {factor:.3g} to match the dose. "
            f"Every Ktrans and plasma volume depends on that scale, which may be {2 * scale_sd:.0%} off."
        )
        added.append(Diagnostic("cam_plasma_scaled", message, ("aif", "dose")))
    with np.errstate(divide="ignore", invalid="ignore"):  # the paper's method can give a Ktrans of 0
        half_widths = np.hypot(
            np.log(result.ktrans_interval / result.ktrans[:, None]), Z_95 * (scale_sd or 0)
        )
    return replace(
        result,
        ktrans=result.ktrans / factor,
        ktrans_interval=result.ktrans[:, None] / factor * np.exp(half_widths * [-1, 1]),
        local=result.local / factor,
        basis=result.basis * factor,
        plasma=result.plasma * factor,
        diagnostics=(*result.diagnostics, *added),
    )


def bound_volumes(result: Compartments) -> Compartments:
    """Limit each Ktrans to its kep, and refit each voxel whose ve + vp exceeds 1 with that sum at 1."""
    volume_per_weight = 1 / np.append(result.kep, 1.0)
    local = result.local.copy()
    is_overfull = local @ volume_per_weight > 1
    # The equality is one more sample with a large weight; the division removes what that leaves.
    triangle = np.linalg.qr(result.basis.T, "r").T
    weight = 1e3 * np.abs(triangle).max()
    targets = np.column_stack([local[is_overfull] @ triangle, np.full(is_overfull.sum(), weight)])
    refitted = fit_nonnegative_weights(targets, np.column_stack([triangle, weight * volume_per_weight]))
    local[is_overfull] = refitted / (1 + 1e-6) / np.maximum(refitted @ volume_per_weight, 1)[:, None]

    is_bound, ktrans = result.ktrans > result.kep, np.minimum(result.ktrans, result.kep)
    lower = result.ktrans_interval[:, 0] * np.where(is_bound, result.kep / result.ktrans.clip(1e-12), 1)
    upper = np.minimum(result.ktrans_interval[:, 1], result.kep_interval[:, 1])
    bounded = replace(
        result,
        ktrans=ktrans,
        ktrans_interval=np.column_stack([lower, upper]),
        local=local,
        ktrans_source=tuple("bound" if flag else name for flag, name in zip(is_bound, result.ktrans_source)),
    )
    added = []
    for name, volume in zip(result.names, result.ktrans / result.kep):
        if volume > 1:
            message = (
                f"The {name.lower()} compartment's Ktrans is limited to kep; it was {volume:.3g} times that."
            )
            added.append(Diagnostic("cam_volume_bound", f"{message} {_EXCESS_VOLUME}", ("aif", "aif_scale")))
    return replace(bounded, diagnostics=(*result.diagnostics, *added))


def diagnose_volumes(result: Compartments) -> Compartments:
    """Add diagnostics for volume fractions well above 1."""
    volumes, added = result.ktrans / result.kep, []
    if volumes.max() > MAX_UNBOUNDED_VOLUME:
        name = result.names[volumes.argmax()].lower()
        message = f"The {name} compartment's Ktrans / kep is {volumes.max():.2g}. {_EXCESS_VOLUME}"
        added.append(Diagnostic("cam_volume_above_one", message, ("aif",)))
    is_overfull = result.local[result.included, -1] > MAX_UNBOUNDED_VOLUME
    if not result.blind and is_overfull.mean() > MAX_OVERFULL_FRACTION:
        message = (
            "Some voxels have a plasma volume well above 1, so the input function is probably too low and "
            "every Ktrans too high."
        )
        added.append(Diagnostic("cam_plasma_above_one", message, ("aif",)))
    return replace(result, diagnostics=(*result.diagnostics, *added))
