"""One Gauss-Newton step from block measurements to rigid or smooth fields.

`fields` is (images, 3, modes), `gradient` (images, 3, blocks), `information` (images, 3, 3, blocks) with unit
trace for each image, and `modes` (blocks, modes) is the basis at the blocks' centres.
"""

import numpy as np
from scipy.spatial.transform import Rotation

from dcelib.motion.field import AFFINE_MODE_COUNT, FieldBasis

BLOCKS_PER_MODE = 2
PRIOR_BLOCKS = 0.1  # the pull of translation towards zero, which holds an axis that has no contrast
SPECTRUM_EXPONENT = 1.25  # a mode's prior variance is its bending energy to minus this power
MAX_COMPONENT_COUNT = 256  # temporal components; a longer series keeps only those that its data span
LEADING_COMPONENT_COUNT = 3
MIN_TRAILING_INFLATION = 6.0  # the other components are selected from noise, which overstates their power
STIFFNESS_CANDIDATES = np.geomspace(1e-12, 1e-2, 41)[:, None]
CONJUGATE_GRADIENT_STEPS = 5
ROTATION_CHI_SQUARE = 2.0  # Akaike's penalty for one parameter


def update_rigid(
    fields: np.ndarray, gradient: np.ndarray, information: np.ndarray, modes: np.ndarray, basis: FieldBasis
) -> np.ndarray:
    """The fields after a step over rotations and translations."""
    linear = slice(1, AFFINE_MODE_COUNT)
    mm_per_unit = basis.extent_mm / np.sqrt(12)  # the linear modes have unit RMS
    radius_mm = np.linalg.norm(mm_per_unit)
    points = modes[:, linear] * mm_per_unit / radius_mm
    translations, rotations = (
        np.eye(3)[..., None].repeat(len(points), 2),
        np.cross(np.eye(3)[:, None], points).mT,
    )
    if not (movable := np.greater(basis.shape, 2)).all():
        rotations[movable] = 0  # a single slice turns only about its normal
    jacobian = np.concat([translations, rotations], dtype=np.float32)  # (parameters, 3, blocks)
    outer = jacobian[:, None, :, None] * jacobian[:, None]
    hessian = (information.reshape(len(fields), -1) @ outer.reshape(36, -1).T).reshape(-1, 6, 6)

    rotation = Rotation.from_matrix(np.eye(3) + fields[..., linear] / mm_per_unit)
    current = np.hstack([fields[..., 0], rotation.as_rotvec() * radius_mm])
    stiffness = PRIOR_BLOCKS / len(modes)
    descent = np.tensordot(gradient, jacobian, ((1, 2), (1, 2))) - stiffness * current
    step = np.linalg.solve(hessian + np.eye(6) * stiffness, descent[..., None])[..., 0]
    updated = np.zeros_like(fields)
    updated[..., 0] = fields[..., 0] + rotation.apply(step[:, :3])
    rotation *= Rotation.from_rotvec(step[:, 3:] / radius_mm)
    updated[..., linear] = (rotation.as_matrix() - np.eye(3)) * mm_per_unit
    return updated


def update_deformable(
    fields: np.ndarray,
    gradient: np.ndarray,
    information: np.ndarray,
    modes: np.ndarray,
    basis: FieldBasis,
    noise_inflation: float,
) -> np.ndarray:
    """The fields after a step over smooth deformations, with the stiffness that the data support.

    The fields are split into temporal principal components. Each has its own noise level, measured from
    the scatter between blocks, and its own stiffness, which maximises its marginal likelihood. So a drift
    of the whole body stays nearly rigid, breathing bends as far as its many frames show, and a component
    that only enhancement drives shrinks to nothing. Errors of neighbouring blocks are correlated, so the
    noise variance is multiplied by `noise_inflation`, in a volume.
    """
    coordinates = _Coordinates(information, modes, basis)
    eigenvalues, is_translation = coordinates.eigenvalues, coordinates.is_translation
    current, descent = coordinates.from_fields(fields), coordinates.from_forces(gradient)
    data = descent + eigenvalues * current
    if len(data) > max(MAX_COMPONENT_COUNT, data.shape[1]):
        # The other components hold no data, and a square basis would cost the cube of the frame count.
        vectors = np.linalg.svd(data / np.sqrt(eigenvalues), full_matrices=False)[0][:, ::-1]
    else:
        vectors = np.linalg.eigh((data / eigenvalues) @ data.T)[1]
    components = vectors.T

    scatter = components.astype(np.float32) @ gradient.reshape(len(fields), -1)
    inflation = np.full((len(components), 1), max(noise_inflation, MIN_TRAILING_INFLATION), float)
    inflation[-LEADING_COMPONENT_COUNT:] = noise_inflation
    inflation **= np.mean(np.greater(basis.shape, 2))  # each dimension adds correlated neighbours
    noise = inflation * np.sum(scatter**2, axis=1, keepdims=True) + 1e-20
    data = components @ data
    # Rotation within the slices bends nothing, so where it is significant it is the prior's mean.
    angles = data @ coordinates.rotation[:, None]
    prior_mean = angles * np.maximum(1 - ROTATION_CHI_SQUARE * noise / (angles**2 + 1e-300), 0)
    prior_mean = prior_mean * coordinates.rotation
    chi_square = (data - eigenvalues * prior_mean) ** 2 / (noise * eigenvalues)
    expected = 1 + eigenvalues * ~is_translation / STIFFNESS_CANDIDATES
    deviance = chi_square @ (1 / expected).T + np.log(expected).sum(axis=1)
    stiffness = np.where(
        is_translation, PRIOR_BLOCKS / len(modes), STIFFNESS_CANDIDATES[np.argmin(deviance, axis=1)]
    )

    # Conjugate gradients, preconditioned by the mean information.
    solution = components @ current
    residual = components @ descent - stiffness * (solution - prior_mean)
    direction, previous_norm = np.zeros_like(solution), 1.0
    for _ in range(CONJUGATE_GRADIENT_STEPS):
        preconditioned = residual / (eigenvalues + stiffness)
        norm = np.vdot(residual, preconditioned) + 1e-300
        direction, previous_norm = preconditioned + norm / previous_norm * direction, norm
        forces = np.einsum("nijb,njb->nib", information, coordinates.to_blocks(vectors @ direction))
        product = components @ coordinates.from_forces(forces) + stiffness * direction
        length = norm / (np.vdot(direction, product) + 1e-300)
        solution += length * direction
        residual -= length * product
    return coordinates.to_fields(vectors @ solution, fields.shape[2])


class _Coordinates:
    """(images, 3 * modes) coordinates: the prior is white, and the mean information nearly diagonal."""

    def __init__(self, information: np.ndarray, modes: np.ndarray, basis: FieldBasis) -> None:
        self.count = min(modes.shape[1], max(AFFINE_MODE_COUNT, len(modes) // BLOCKS_PER_MODE))
        relative_energy = basis.energy[1 : self.count] / basis.energy[1:].min()
        # Translation gets so large a scale that it becomes the last eigenvector of each axis.
        self.scale = np.concat([[1], 0.01 * relative_energy ** (-SPECTRUM_EXPONENT / 2)])
        scaled = modes[:, : self.count] * self.scale
        mean = np.einsum("niib->ib", information) / len(information)
        values, self.vectors = np.linalg.eigh((scaled.T * mean[:, None]) @ scaled)
        self.modes = scaled.astype(np.float32)
        self.eigenvalues = np.maximum(values, 1e-16).ravel()
        self.is_translation = np.arange(values.size) % self.count == self.count - 1
        generator = np.zeros((1, 3, self.count))
        generator[0, :, 1:AFFINE_MODE_COUNT] = np.cross(
            np.eye(3)[basis.slice_axis], np.diag(basis.extent_mm)
        ).T
        rotation = self.from_fields(generator)[0] * ~self.is_translation
        self.rotation = rotation / np.sqrt(rotation**2 @ self.eigenvalues)

    def from_fields(self, fields: np.ndarray) -> np.ndarray:
        return self._rotate(fields[..., : self.count] / self.scale)

    def from_forces(self, forces: np.ndarray) -> np.ndarray:
        return self._rotate((forces.reshape(-1, len(self.modes)) @ self.modes).reshape(len(forces), 3, -1))

    def to_fields(self, coordinates: np.ndarray, mode_count: int) -> np.ndarray:
        return np.pad(
            self._unrotate(coordinates) * self.scale, [(0, 0), (0, 0), (0, mode_count - self.count)]
        )

    def to_blocks(self, coordinates: np.ndarray) -> np.ndarray:
        coefficients = self._unrotate(coordinates).astype(np.float32).reshape(-1, self.count)
        return (coefficients @ self.modes.T).reshape(len(coordinates), 3, -1)

    def _rotate(self, coefficients: np.ndarray) -> np.ndarray:
        return (coefficients.swapaxes(0, 1) @ self.vectors).swapaxes(0, 1).reshape(len(coefficients), -1)

    def _unrotate(self, coordinates: np.ndarray) -> np.ndarray:
        return (coordinates.reshape(len(coordinates), 3, -1).swapaxes(0, 1) @ self.vectors.mT).swapaxes(0, 1)
