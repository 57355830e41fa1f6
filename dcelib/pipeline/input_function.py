"""The input function stage: one plasma curve for the scan, shared by all ROIs."""

from functools import reduce
from typing import Any

import numpy as np

from dcelib import aif, population, readers
from dcelib.aif.scan import MUSCLE_VE
from dcelib.errors import InputError
from dcelib.pipeline.cache import record_diagnostics, stage
from dcelib.pipeline.concentration import ConcentrationStages


class InputFunctionStages(ConcentrationStages):
    """Estimates the input function, or reads it."""

    @stage
    def input_function(self) -> aif.InputFunction:
        """Plasma concentration at each frame, where it came from, and how it was calibrated."""
        result = self._create_input_function()
        record_diagnostics(*result.diagnostics)
        return result

    @stage
    def purity(self) -> np.ndarray:
        """(x, y, z) purity of each enhancing voxel (Lin eq. 4)."""
        return aif.purity_map(self.blood_curves, self.enhancement)

    def _create_input_function(self) -> aif.InputFunction:
        scan, rule, scale_method = self._create_scan(), self.get_setting("aif"), self.get_setting("aif_scale")
        name = rule if isinstance(rule, str) else None
        if voxel := self.get_setting("artery_voxel"):
            if not all(0 <= index < size for index, size in zip(voxel, self.study.shape)):
                message = f"artery_voxel must lie within the image of {self.study.shape}; got {voxel}."
                raise InputError(message, "artery_voxel")
            return aif.measure_input(scan, np.array([voxel]), scale_method)
        if name == "auto" and self.study.plasma is not None:
            return aif.get_tabulated_input(scan, self.times_s, self.study.plasma, scale_method)
        if name in ("auto", "blind"):
            return aif.estimate_input(scan, scale_method, self.get_setting("aif_voxels"), name == "blind")
        if name in population.CURVES:
            return aif.get_population_input(scan, name, scale_method)
        if readers.is_table(name) if name else np.ndim(rule) == 1:
            samples = readers.read_aif_samples(rule, self.times_s, scan.haematocrit, note=record_diagnostics)
            return aif.get_tabulated_input(scan, *samples, scale_method)
        return aif.measure_input(
            scan, self._read_artery_mask(rule), scale_method, self.get_setting("aif_voxels")
        )

    def _read_artery_mask(self, source: Any) -> np.ndarray:
        """(n, 3) voxels. `mask_label` applies only if there are several regions: it may be the tumour's."""
        regions = readers.read_rois(source, self.study, **self.reader_options)
        if len(regions) == 1:
            return np.argwhere(regions[0].mask)
        if (labels := self.get_setting("mask_label")) is None:
            raise InputError(
                f"The mask given as aif has {len(regions)} labels. Choose the artery's with mask_label.",
                "aif",
                "mask_label",
            )
        regions = readers.read_rois(source, self.study, labels, **self.reader_options)
        return np.argwhere(np.any([region.mask for region in regions], axis=0))

    def _create_scan(self) -> aif.Scan:
        enhancement, blood = self.enhancement, None
        if not self.is_concentration:
            blood = aif.BloodSignal(*map(self.value, ("blood_t1", "flip", "tr_ms", "relaxivity")))
        return aif.Scan(
            signal=self.signal,
            times_s=self.times_s,
            enhancement=enhancement,
            haematocrit=self.value("haematocrit"),
            dose=self.value("dose"),
            blood=blood,
            convert_tissue=self.curves,
            get_tissue_t1=self.get_tissue_t1,
            voxel_mm=tuple(self.study.voxel_mm),
            b1=self.aligned_b1 if blood else None,
            clipping_threshold=self.clipping_threshold,
            roi_mask=reduce(np.logical_or, [roi.mask for roi in self.rois]) if self.rois else None,
            reference_mask=self.aligned_reference_mask,
            reference_ve=self.get_setting("reference_ve") or MUSCLE_VE,
        )
