"""Everything that an analysis found, detached from its scan."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Protocol, Self

import numpy as np
from pydantic_core import from_json, to_json

from dcelib.aif import InputFunction
from dcelib.cam.result import Compartments
from dcelib.errors import Diagnostic
from dcelib.motion import Motion
from dcelib.results.summary import Summary, build_summary
from dcelib.settings import Settings
from dcelib.study import AcquisitionValue, Geometry
from dcelib.voxels import Map

TUMOUR_CODES = {0: "outside the tumour", 1: "used to find the compartments", 2: "weak, invalid or an outlier"}


class LazyMaps(Mapping[str, Map]):
    """Maps that are built on access, and kept only if `is_cached`: a large scan's take gigabytes."""

    def __init__(self, builders: Mapping[str, Callable[[], Map]], is_cached: bool = False) -> None:
        self._builders, self._is_cached = builders, is_cached
        self._cache: dict[str, Map] = {}

    def __getitem__(self, name: str) -> Map:
        image = self._cache.get(name) or self._builders[name]()
        if self._is_cached:
            self._cache[name] = image
        return image

    def __contains__(self, name: object) -> bool:
        return name in self._builders

    def __iter__(self) -> Iterator[str]:
        return iter(self._builders)

    def __len__(self) -> int:
        return len(self._builders)


@dataclass(frozen=True, eq=False)
class RoiResult:
    """One ROI. The rows of `curves` and of `compartments` follow `voxels`, as `volume[mask]` does."""

    label: int
    name: str
    voxels: np.ndarray  # (n, 3) indices
    mean_curve: np.ndarray  # (frames,) mM
    fitted_curve: np.ndarray | None = None  # (frames,) mM: the voxel model's fit to `mean_curve`
    parameters: dict[str, float] = field(default_factory=dict)  # of that fit, by map name
    compartments: Compartments | None = None
    curves: np.ndarray | None = None  # (n, frames) mM

    @property
    def index(self) -> tuple[np.ndarray, ...]:
        """Selects the ROI's voxels from a volume."""
        return tuple(self.voxels.T)

    def to_mask(self, shape: tuple[int, ...]) -> np.ndarray:
        return self.to_volume(np.ones(len(self.voxels), bool), shape, False)

    def to_volume(self, rows: np.ndarray, shape: tuple[int, ...], fill: Any = np.nan) -> np.ndarray:
        """Return `rows` (n, ...) on a grid of `shape`, with `fill` outside the ROI."""
        volume = np.full((*shape, *rows.shape[1:]), fill, rows.dtype if fill == 0 else np.float32, "F")
        volume[self.index] = rows
        return volume


@dataclass(frozen=True, eq=False)
class Result:
    """The maps, curves and provenance of one analysis. It needs no scan, and fits nothing.

    `Analysis.result` and `load_result` return it. A result of dcelib 0.1 has no anatomy, hull, voxel curves
    or motion record: those fields are None or empty.

    Examples
    --------
    >>> result = dcelib.Analysis(series="demo:phantom").result
    >>> result.summary()["compartments"]["count"], result.maps["ktrans"].unit
    (3, '1/min')
    """

    version: str  # of the dcelib that computed it
    settings: Settings
    geometry: Geometry
    times_s: np.ndarray  # (frames,)
    baseline_frames: tuple[int, ...]
    acquisition: dict[str, AcquisitionValue]
    input_function: InputFunction
    rois: tuple[RoiResult, ...]
    region: np.ndarray  # (x, y, z) bool: the voxels that were mapped
    stored_maps: Mapping[str, Map]  # `maps`, without those that it derives from `rois`
    diagnostics: tuple[Diagnostic, ...] = ()  # the most severe first
    underlay: np.ndarray | None = None  # (x, y, z): the scan before contrast; zero for a series in mM
    enhanced_image: np.ndarray | None = None  # (x, y, z): each voxel at its brightest
    motion: Motion | None = None
    seed_voxel: tuple[int, ...] | None = None  # where the ROI was grown from one
    checksums: dict[str, str] = field(default_factory=dict)  # SHA-256 of each input, by setting
    library_versions: dict[str, str] = field(default_factory=dict)
    credit: str = ""
    truth: dict[str, np.ndarray] = field(default_factory=dict)  # a phantom's ktrans, kep and plasma
    stored_summary: Summary | None = None

    @property
    def result(self) -> Self:
        """Itself, so that a function can take an `Analysis` or a `Result`."""
        return self

    @property
    def compartments(self) -> Compartments | None:
        """CAM-CM of the first ROI."""
        return self.rois[0].compartments if self.rois else None

    @cached_property
    def region_index(self) -> tuple[np.ndarray, ...]:
        """Selects the voxels of `region` from a volume, without scanning the mask each time."""
        return np.nonzero(self.region)

    @cached_property
    def tumour(self) -> np.ndarray | None:
        """(x, y, z) bool: the first ROI."""
        return self.rois[0].to_mask(self.geometry.shape) if self.rois else None

    @cached_property
    def maps(self) -> Mapping[str, Map]:
        """Every map by file name, (x, y, z) or (x, y, z, J), NaN where nothing was fitted."""
        builders = {}
        for number, roi in enumerate(self.rois, 1):
            suffix = f"_roi{number}" if number > 1 else ""
            for name in ("compartments", "fractions", "tumour"):
                if roi.compartments and name + suffix not in self.stored_maps:
                    builders[name + suffix] = partial(_build_compartment_map, name, roi, self.geometry.shape)
        return ChainMap(LazyMaps(builders), self.stored_maps)  # type: ignore[arg-type]

    def summary(self) -> Summary:
        """Return a copy of what `summary.json` holds."""
        return from_json(self._summary_json)

    @cached_property
    def _summary_json(self) -> bytes:
        return to_json(self.stored_summary or build_summary(self))


def _build_compartment_map(name: str, roi: RoiResult, shape: tuple[int, ...]) -> Map:
    cam = roi.compartments
    assert cam is not None
    order = ", ".join(cam.names).lower()
    if name == "compartments":
        description = f"Local Ktrans of each tissue, then the plasma volume: {order}."
        return Map(roi.to_volume(cam.local, shape), "1/min; the last volume is a fraction", description)
    if name == "fractions":
        return Map(roi.to_volume(cam.fractions, shape), "fraction", f"Each compartment's share: {order}.")
    codes = roi.to_volume((2 - cam.included).astype(np.uint8), shape, 0)
    return Map(codes, "", "The tumour, and which of its voxels CAM-CM used.", TUMOUR_CODES)


class ResultSource(Protocol):
    """A `Result`, or an `Analysis`, which computes one."""

    @property
    def result(self) -> Result: ...
