"""The whole pipeline. A notebook reads its stages, the dashboard changes its settings, a cohort maps it."""

from functools import cache, cached_property
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from platform import python_version
from typing import Any, Self

import numpy as np

from dcelib import __version__, folders, readers
from dcelib.errors import SEVERITIES
from dcelib.pipeline.cache import Record, get_current_record, stage
from dcelib.pipeline.compartments import CompartmentStages
from dcelib.results import Result, RoiResult, Summary, write_result
from dcelib.results.writing import write_nifti
from dcelib.settings import IN_MEMORY, PATH_SETTINGS, Settings
from dcelib.study import Study
from dcelib.voxels import Map


class Analysis(CompartmentStages):
    """A scan and its settings. Each stage is computed when first read.

    Parameters
    ----------
    settings
        A `Settings`, or the path of a `settings.yaml`.
    **options
        Any setting by name, which overrides `settings`. An array or a nibabel image can stand for a path,
        and a `Study` for the series.

    Examples
    --------
    >>> analysis = Analysis(series="demo:phantom", model="tofts")
    >>> analysis.input_function.source
    'artery'
    """

    def __init__(self, settings: Settings | str | Path | None = None, **options: Any) -> None:
        objects = {name: options[name] for name in PATH_SETTINGS if _is_object(options.get(name))}
        options |= dict.fromkeys(objects, IN_MEMORY)
        if isinstance(settings, Settings):
            super().__init__(settings.replace(**options).resolve_paths(Path.cwd()), objects)
        else:
            super().__init__(Settings.merge_options(settings, **options), objects)

    def replace(self, **changes: Any) -> Self:
        """Return the analysis with other settings. Only the stages that they affect are computed again."""
        changed = type(self)(self.settings, **changes)
        kept_objects = {
            name: value
            for name, value in self._objects.items()
            if getattr(changed.settings, name) == IN_MEMORY
        }
        changed._objects = kept_objects | changed._objects
        changed.reuse_stages(self)
        return changed

    def tumour_volume(self, rows: np.ndarray) -> np.ndarray:
        """Return values of the tumour's voxels, (voxels, ...), as a float32 volume that is NaN elsewhere."""
        volume = np.full((*self.study.shape, *rows.shape[1:]), np.nan, np.float32)
        volume[self.tumour] = rows
        return volume

    @stage
    def remarks(self) -> Record:
        """The `diagnostics` of every stage, and the acquisition values `used`, each with its source."""
        _ = self.enhancement, self.rois, self.input_function, self.roi_compartments, self.maps
        return get_current_record()

    @cached_property
    def result(self) -> Result:
        """Everything that was found, detached from the scan."""
        record, study = self.remarks, self.study
        rois = zip(self.rois, self._roi_voxels, self.roi_fits, self.roi_compartments, self.roi_curves)
        return Result(
            version=__version__,
            settings=self.settings,
            geometry=study.geometry,
            times_s=self.times_s,
            baseline_frames=tuple(range(len(self.times_s))[self.enhancement.baseline]),
            acquisition=record.used,
            input_function=self.input_function,
            rois=tuple(
                RoiResult(roi.label, roi.name, voxels, *fit, cam, curves)
                for roi, voxels, fit, cam, curves in rois
            ),
            region=self.region,
            stored_maps=self.maps | self._t1_map,
            diagnostics=tuple(sorted(record.diagnostics, key=lambda item: SEVERITIES.index(item.severity))),
            underlay=self.enhancement.baseline_signal,
            enhanced_image=self._enhanced_image,
            motion=self.motion,
            seed_voxel=self.seed_voxel,
            checksums=self._checksums,
            library_versions=_get_library_versions(),
            credit=study.credit,
            truth={
                name: np.asarray(study.truth[name])
                for name in ("ktrans", "kep", "plasma")
                if name in study.truth
            },
        )

    def summary(self) -> Summary:
        """Return what `summary.json` holds."""
        return self.result.summary()

    def save(self, out: str | Path, overwrite: bool = False, report: bool = True) -> Path:
        """Write the result directory `out` atomically, and return its path.

        `overwrite` replaces an earlier result, and `report=False` omits `report.html`.
        """
        with folders.create_directory_atomically(
            Path(out), overwrite, self.settings.paths().values()
        ) as staging:
            self.write_outputs(staging, report)
        return Path(out)

    def write_outputs(self, output_directory: Path, report: bool = True) -> None:
        """Fill the existing, empty `output_directory`. Every interface saves through this."""
        write_result(self.result, output_directory)
        if self.settings.save_corrected:
            step_s = self.result.acquisition["frame_time"].value
            write_nifti(output_directory / "corrected.nii.gz", self.signal, self.study.geometry, step_s)
        if report:
            from dcelib.report.document import render_bytes  # plotly is slow to import

            (output_directory / "report.html").write_bytes(render_bytes(self.result))

    @stage
    def _roi_voxels(self) -> tuple[np.ndarray, ...]:
        return tuple(np.argwhere(roi.mask) for roi in self.rois)

    @stage
    def _enhanced_image(self) -> np.ndarray:
        return np.nan_to_num(self.enhancement.baseline_signal + self.enhancement.peak, copy=False)

    @stage
    def _t1_map(self) -> dict[str, Map]:
        """The T1 that was used, where it is not one value for all voxels."""
        if self.is_concentration or np.isscalar(self.aligned_t1) or self.aligned_t1 is None:
            return {}
        values = np.full(self.study.shape, np.nan, np.float32, "F")
        values[self.region] = self.get_tissue_t1(np.argwhere(self.region))
        return {"t1": Map(values, "s", "Tissue T1 before contrast, as used to compute concentration.")}

    @stage
    def _checksums(self) -> dict[str, str]:
        for name in PATH_SETTINGS:
            self.get_setting(name)  # records the dependency
        checksums = {
            name: folders.compute_checksum(*readers.list_input_files(path))
            for name, path in self.settings.paths().items()
        }
        return checksums | {"last_frame": self.study.compute_frame_checksum()}


@cache
def _get_library_versions() -> dict[str, str]:
    return {"Python": python_version()} | {
        name: version(name) for name in ("numpy", "scipy", "numba", "nibabel")
    }


def _is_object(value: Any) -> bool:
    """Whether `value` is data in memory, and not a path, a number or a list of paths."""
    if isinstance(value, list | tuple):
        return not all(isinstance(item, str | PathLike) for item in value)
    return isinstance(value, Study) or bool(getattr(value, "shape", ()))
