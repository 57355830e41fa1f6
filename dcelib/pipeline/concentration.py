"""The stages from signal to concentration curves, and the ROIs that they are read in."""

from typing import Any

import numpy as np

from dcelib import agents, preprocessing, relaxometry
from dcelib.errors import Diagnostic, InputError, MissingValueError
from dcelib.pipeline.cache import record_diagnostics, record_value, stage
from dcelib.pipeline.signal import SignalStages
from dcelib.roi.growing import grow_lesion
from dcelib.study import FlipSeries, Roi

SHORT_T1_S = 0.5  # between that of fat and that of the liver, the shortest among tissues that enhance
CEILING_MARGIN = 0.99  # motion correction interpolates clipped samples to slightly lower values
DOSE_RATIO_RANGE = (0.2, 4.0)  # of the usual dose; beyond it, the stated volume is a placeholder


class ConcentrationStages(SignalStages):
    """Voxel lists are (n, 3) indices."""

    def get_default(self, name: str) -> tuple[Any, str]:
        """Return the typical value for the agent and the field strength, where those are known."""
        if name in ("t1", "blood_t1") and (field_strength := self._get_known_value("field_strength")):
            return agents.get_t1(name, field_strength), f"assumed for {field_strength:.2g} T"
        if name not in ("relaxivity", "dose") or not (agent_name := self._get_known_value("agent")):
            return super().get_default(name)
        agent, source = agents.get_agent(agent_name), f"assumed for {agents.identify_agent(agent_name)}"
        if name == "relaxivity":
            return agent.get_relaxivity(self._get_known_value("field_strength")), source
        dose = agent.molarity * self.study.stated.get("contrast_ml_per_kg", 0)
        if DOSE_RATIO_RANGE[0] <= dose / agent.dose <= DOSE_RATIO_RANGE[1]:
            return round(dose, 4), "the injected volume and the agent's molarity"
        return agent.dose, source

    def _get_known_value(self, name: str) -> Any:
        return self.value(name) if self.get_setting(name) or self.study.stated.get(name) else None

    def require_values(self) -> None:
        """Also refuse a sequence that the signal equation does not describe, and an unknown agent."""
        if agent_name := self.get_setting("agent"):
            agents.get_agent(agent_name)
        if (sequence := self.study.stated.get("sequence")) and not self.is_concentration:
            raise InputError(
                f"The files state a sequence of type {sequence.replace('_', ' ')}, but only spoiled gradient "
                "echo signal can be converted to concentration. Choose the T1-weighted dynamic series, or "
                "convert this one to mM elsewhere and set concentration.",
                "series_number",
                "concentration",
            )
        super().require_values()

    @stage
    def enhancement(self) -> preprocessing.Enhancement:
        """The baseline frames, and which voxels take up contrast."""
        baseline_frames = self.get_setting("baseline_frames")
        enhancement = preprocessing.compute_enhancement(
            self.signal, self.times_s, self.is_concentration, baseline_frames, self.study.voxel_mm
        )
        record_diagnostics(*enhancement.diagnostics)
        return enhancement

    @stage
    def clipping_threshold(self) -> float:
        """The signal from which a sample counts as clipped; infinite where the series has no ceiling."""
        ceiling = preprocessing.find_signal_ceiling(self.study.signal, self.enhancement.noise)
        if np.isfinite(ceiling):
            message = f"The signal is clipped at {ceiling:g}. Samples at that value are not fitted."
            record_diagnostics(Diagnostic("clipped_signal", message, severity="info"))
        return CEILING_MARGIN * ceiling

    @property
    def seed_voxel(self) -> tuple[int, int, int] | None:
        """The voxel that the tumour is grown from, or None where it is not grown."""
        if self.given_rois:
            return None
        return self.get_setting("seed_voxel") or self.study.stated.get("seed_voxel")

    @stage
    def rois(self) -> tuple[Roi, ...]:
        """The regions of interest, given or grown."""
        if seed := self.seed_voxel:
            lesion = grow_lesion(
                self.enhancement, seed, self.study.voxel_mm, self.get_setting("seed_volume_ml")
            )
            record_diagnostics(*lesion.diagnostics)
            return (Roi(1, "Tumour", lesion.mask),)
        return self.aligned_rois

    @property
    def tumour(self) -> np.ndarray | None:
        """(x, y, z) bool: the first ROI, or None where there is none."""
        return self.rois[0].mask if self.rois else None

    @stage
    def roi_curves(self) -> tuple[np.ndarray, ...]:
        """For each ROI, (voxels, frames) in mM, in the order of `volume[roi.mask]`."""
        return tuple(self.curves(np.argwhere(roi.mask)) for roi in self.rois)

    @property
    def tumour_curves(self) -> np.ndarray:
        """(voxels, frames) in mM, in the order of `volume[tumour]`."""
        if not self.rois:
            raise MissingValueError("This needs a tumour: give a mask or a seed voxel.", "mask", "seed_voxel")
        return self.roi_curves[0]

    def curves(self, voxels: np.ndarray) -> np.ndarray:
        """Return (n, frames) tissue concentration in mM; NaN where a sample is saturated or invalid."""
        return self._convert_signal(voxels, is_blood=False)

    def blood_curves(self, voxels: np.ndarray) -> np.ndarray:
        """As `curves`, but with blood's T1: a T1 measured in flowing blood is far too short."""
        return self._convert_signal(voxels, is_blood=True)

    def get_tissue_t1(self, voxels: np.ndarray) -> np.ndarray | float:
        """Return tissue T1 before contrast in seconds: (n,), or one value for all voxels."""
        t1, index = self._t1_source, tuple(voxels.T)
        if isinstance(t1, FlipSeries):
            tr_ms = self._vfa_tr_ms
            return relaxometry.vfa_t1(t1.signal[index], t1.flips, tr_ms, self._get_b1(voxels)).t1_s
        return t1[index] if isinstance(t1, np.ndarray) else t1

    @property
    def tissue_t1_sd(self) -> float:
        """The SD of the logarithm of tissue's T1, and so of its concentration; zero unless T1 is assumed."""
        is_known = self.is_concentration or self.aligned_t1 is not None or self._get_known_value("t1")
        return 0.0 if is_known else agents.ASSUMED_T1_SD

    def _get_b1(self, voxels: np.ndarray) -> np.ndarray | float:
        return 1.0 if self.aligned_b1 is None else self.aligned_b1[tuple(voxels.T)]

    def _convert_signal(self, voxels: np.ndarray, is_blood: bool) -> np.ndarray:
        curves = preprocessing.gather_curves(self.signal, voxels)
        if np.isfinite(self.clipping_threshold):
            curves = np.where(curves < self.clipping_threshold, curves, np.float32(np.nan))
        if not self.is_concentration:
            curves = relaxometry.concentration(
                curves,
                self.enhancement.baseline_signal[tuple(voxels.T)],
                self.value("blood_t1") if is_blood else self.get_tissue_t1(voxels),
                self._get_b1(voxels) * self.value("flip"),
                self.value("tr_ms"),
                self.value("relaxivity"),
            )
        curves = curves.astype(np.float32, copy=False)
        curves[:, : self.enhancement.baseline.start] = 0  # before the steady state, which mimics contrast
        return curves

    @stage
    def _t1_source(self) -> float | np.ndarray | FlipSeries:
        series = self.aligned_t1
        if not isinstance(series, FlipSeries):
            return self.value("t1") if series is None else series
        angles = ", ".join(f"{flip:g}" for flip in series.flips)
        tissue = series.signal[self.enhancement.enhancing]
        sample, tr_ms = tissue[:: len(tissue) // 1000 + 1], self._vfa_tr_ms
        t1 = relaxometry.vfa_t1(sample[(sample > 0).all(axis=1)], series.flips, tr_ms).t1_s
        if np.sum(t1 > SHORT_T1_S) < len(t1) / 3:
            message = (
                f"At flip angles {angles}, most enhancing tissue gets no T1 or one as short as fat's. Check "
                "that the angles follow the order of the images, and that those share one gain and TR."
            )
            record_diagnostics(Diagnostic("implausible_vfa_t1", message, ("vfa_flips", "vfa_tr_ms")))
        record_value("t1", "a map", f"fitted to flip angles {angles}")
        return series

    @stage
    def _vfa_tr_ms(self) -> float:
        series = self.aligned_t1
        assert isinstance(series, FlipSeries)
        if tr_ms := self.get_setting("vfa_tr_ms"):
            return record_value("vfa_tr_ms", tr_ms, "given")
        if series.tr_ms:
            return record_value("vfa_tr_ms", series.tr_ms, "the files")
        tr_ms = self.value("tr_ms")
        message = (
            f"The flip-angle images state no repetition time, so the dynamic series' TR of {tr_ms:g} ms is "
            "assumed. T1 is proportional to it, so give their TR if it differs."
        )
        record_diagnostics(Diagnostic("vfa_tr_assumed", message, ("vfa_tr_ms",)))
        return record_value("vfa_tr_ms", tr_ms, "assumed")
