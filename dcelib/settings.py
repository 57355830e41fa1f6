"""Every option, declared once: the command line, notebooks, cohort table and widgets derive from this."""

import os
from collections.abc import Iterable
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from dcelib.errors import InputError

__all__ = ["Settings"]

FORMAT = 1
DEMO_PREFIX = "demo:"
IN_MEMORY = "<in memory>"  # stands for an array or image given in place of a path
REDACTED = "<file>"  # stands for a path in all that is shared
AIF_RULES = ("auto", "blind", "parker", "georgiou", "preclinical")
EXPORT_FORMATS = ("dicom", "bids", "figures", "curves")
PATH_SETTINGS = ("series", "mask", "reference_mask", "times", "vfa", "t1", "b1", "aif")
# Used, and listed in the report, where neither the settings nor the files give a value.
ASSUMED = {"relaxivity": 4.5, "haematocrit": 0.42, "dose": 0.1, "t1": 1.4, "blood_t1": 1.6}
# Mutually exclusive settings: a new value for one resets the others.
ALTERNATIVES = (
    ("mask", "seed_voxel", "outline"),
    ("frame_time", "times"),
    ("aif", "artery_voxel"),
    ("t1", "vfa"),
)
_CHOICE_SETTINGS = ("method", "model", "compartments", "delay", "motion", "aif_scale", "alignment")
_YAML_HEADER = (
    "# This is the only file of the result that holds input paths, which may name the patient.\n"
    "# Leave it out when you share the result. `dcelib analyze --settings` repeats the run from it.\n"
)


def normalise_name(text: str) -> str:
    """Return a setting's name or a choice, however it was capitalised, spaced or hyphenated."""
    return "_".join(text.lower().replace("-", " ").split())


def _split_numbers(value: Any) -> Any:
    return value.strip("()[] ").replace(",", " ").split() if isinstance(value, str) else value


def _convert_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _normalise_value(name: str, value: Any) -> Any:
    if name in ("mask", "mask_label") and isinstance(value, list | tuple) and len(value) < 2:
        value = value[0] if value else None
    if not isinstance(value, str):
        return value
    word = normalise_name(value)
    if word in ("", "null", "~") or (word == "none" and name not in ("motion", "compartments")):
        return None
    if name == "mask_label" and "," in value:
        return [label.strip() for label in value.strip("()[] ").split(",") if label.strip()]
    if name in ("concentration", "save_corrected"):
        return word.removesuffix(".0")  # a column of ones with blanks is often saved as 1.0
    return word if name in _CHOICE_SETTINGS or (name == "aif" and word in AIF_RULES) else value.strip()


Text = Annotated[str, BeforeValidator(_convert_path)]
Voxel = Annotated[tuple[int, int, int], BeforeValidator(_split_numbers)]
Label = Annotated[int | str, Field(union_mode="left_to_right")]
Auto = Literal["auto"]


def _declare(group: str, default: Any, label: str, help: str, unit: str = "", **limits: Any) -> Any:
    return Field(
        default, title=label, description=help, json_schema_extra={"unit": unit, "group": group}, **limits
    )


_scan, _roi, _acquisition, _motion, _aif, _cam, _maps = (
    partial(_declare, group)
    for group in ("Scan", "ROIs", "Acquisition", "Motion", "Input function", "Compartments", "Voxel maps")
)


class Settings(BaseModel):
    """The inputs and choices of one analysis. None means: take it from the files, or assume it.

    Examples
    --------
    >>> Settings(flip="20", model="Extended Tofts").replace(tr_ms=4).flip
    20.0
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    series: Text | None = _scan(
        None, "Scan", "The dynamic scan: a 4-D image, or a directory of volumes or DICOM."
    )
    series_number: int | None = _scan(
        None, "Series number", "The DICOM series to read, where there are several."
    )
    concentration: bool = _scan(False, "Already in mM", "The series is already in mM.")
    frame_time: float | None = _scan(
        None, "Time between frames", "The time between frames.", "s", ge=0.05, le=600
    )
    times: Text | None = _scan(None, "Frame times", "A table of frame times, for uneven frames.")
    baseline_frames: int | None = _scan(
        None, "Baseline frames", "Frames before the bolus; detected by default.", ge=1
    )

    mask: Text | tuple[Text, ...] | None = _roi(
        None, "Mask", "The ROIs: one or more mask or label images, DICOM SEG or RTSTRUCT."
    )
    mask_label: Label | tuple[Label, ...] | None = _roi(
        None, "Labels", "The labels to analyse, by number or name; by default all."
    )
    alignment: Literal["position", "coordinates", "voxel"] = _roi(
        "position",
        "Alignment",
        "Match masks and maps by position, coordinates (ignoring DICOM's frame of reference) or voxel.",
    )
    seed_voxel: Voxel | None = _roi(None, "Seed voxel", "A voxel I,J,K (from 0) to grow the tumour from.")
    seed_volume_ml: float | None = _roi(
        None, "Largest volume", "The largest lesion to grow from the seed.", "mL", gt=0
    )
    outline: str | None = _roi(None, "Drawing", "ROIs drawn in the dashboard, as runs of voxels.")

    tr_ms: float | None = _acquisition(
        None, "Repetition time", "The sequence's repetition time.", "ms", ge=0.5, le=500
    )
    flip: float | None = _acquisition(
        None, "Flip angle", "The dynamic series' flip angle.", "degrees", ge=1, le=90
    )
    field_strength: float | None = _acquisition(
        None, "Field strength", "It sets the default relaxivity and T1.", "T", ge=0.05, le=22
    )
    agent: str | None = _acquisition(
        None, "Contrast agent", "The agent's name, which sets the default relaxivity and dose."
    )
    relaxivity: float | None = _acquisition(None, "Relaxivity", "The agent's r1.", "1/s/mM", ge=0.5, le=100)
    dose: float | None = _acquisition(None, "Dose", "The injected dose.", "mmol/kg", gt=0, le=2)
    haematocrit: float | None = _acquisition(
        None, "Haematocrit", "Large-vessel haematocrit.", "fraction", ge=0, le=0.8
    )
    t1: float | Text | None = _acquisition(
        None, "Tissue T1", "Tissue T1 before contrast: a value or a map.", "s", union_mode="left_to_right"
    )
    blood_t1: float | None = _acquisition(None, "Blood T1", "Blood T1 before contrast.", "s", ge=0.5, le=4)
    vfa: Text | None = _acquisition(
        None, "Flip-angle images", "Variable-flip-angle images for T1: a 4-D image or a directory."
    )
    vfa_flips: Annotated[tuple[float, ...], BeforeValidator(_split_numbers)] | None = _acquisition(
        None, "Flip-angle images' angles", "The angles of the flip-angle images, such as 2,10,20.", "degrees"
    )
    vfa_tr_ms: float | None = _acquisition(
        None, "Flip-angle images' TR", "The TR of the flip-angle images.", "ms", ge=0.5, le=500
    )
    b1: Text | None = _acquisition(
        None, "B1 map", "A map of actual over nominal flip angle, as a ratio or in percent."
    )

    motion: Literal["auto", "none", "rigid", "deformable"] = _motion(
        "auto", "Motion correction", "auto (where motion is detected), none, rigid or deformable."
    )
    mask_frame: int | None = _motion(
        None,
        "Mask's frame",
        "The frame (from 0) that the ROIs were drawn on; by default one before contrast.",
        ge=0,
    )
    save_corrected: bool = _motion(
        False, "Save corrected series", "Save the motion-corrected series with the result."
    )

    aif: Text = _aif(
        "auto",
        "Input function",
        "The input function: auto (the best vessel), blind, a CSV file, a mask, or a population curve: "
        "parker, georgiou or preclinical.",
    )
    artery_voxel: Voxel | None = _aif(
        None, "Artery voxel", "A voxel I,J,K (from 0) to take the input function from."
    )
    aif_voxels: int | None = _aif(
        None, "Arterial voxels", "Arterial voxels to average; chosen by default.", ge=1, le=1000
    )
    aif_scale: Literal["auto", "measured", "dose", "reference"] = _aif(
        "auto",
        "Scale",
        "What sets the input function's height: auto (all evidence), measured, dose or reference.",
    )
    reference_mask: Text | None = _aif(
        None, "Reference tissue", "A mask of a reference tissue, usually muscle."
    )
    reference_ve: float | None = _aif(
        None, "Reference ve", "The reference tissue's ve; by default muscle's.", "fraction", gt=0, le=1
    )

    compartments: Literal["auto", "none"] | Annotated[int, Field(ge=2, le=6)] = _cam(
        "auto", "Compartments, J", "J, the number of compartments with plasma: auto, 2 to 6, or none."
    )
    method: Literal["robust", "paper"] = _cam(
        "robust", "Method", "CAM-CM as improved here (robust), or as published (paper)."
    )
    intensity_threshold: float = _cam(
        0.05,
        "Intensity threshold",
        "CAM-CM skips voxels whose mean is below this fraction of the highest.",
        ge=0,
        lt=1,
    )
    variation_threshold: float = _cam(
        0.05,
        "Variation threshold",
        "CAM-CM skips voxels whose variation is below this fraction of the highest.",
        ge=0,
        lt=1,
    )
    dropped_frames: int | None = _cam(
        None,
        "Dropped frames",
        "Leading frames that CAM-CM omits; by default none, or those before uptake with method paper.",
        ge=0,
    )
    clusters: int | None = _cam(None, "Clusters", "The number of clusters; chosen by default.", ge=2, le=40)
    seed: int = _cam(0, "Random seed", "Seeds every random choice, so that a run can be repeated.", ge=0)

    model: Literal["tofts", "extended_tofts", "patlak", "2cum", "2cxm", "reference_region"] = _maps(
        "extended_tofts",
        "Model",
        "The voxel model: tofts, extended_tofts, patlak, 2cum, 2cxm or reference_region.",
    )
    delay: Auto | bool = _maps(
        "auto",
        "Arrival delay",
        "Fit each voxel's arrival delay: on, off, or auto (where the frames are fast enough).",
    )

    def __init__(self, /, **values: Any) -> None:
        """Values may be text. None or a blank stands for the default."""
        self.validate_names(values)
        normalised = {name: _normalise_value(name, value) for name, value in values.items()}
        try:
            super().__init__(**{name: value for name, value in normalised.items() if value is not None})
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            raise InputError(self._format_validation_error(name, values[name], error)) from None
        for group in ALTERNATIVES:
            if len(given := [name for name in group if self.is_set(name)]) > 1:
                raise InputError(f"Give {' or '.join(given)}, not both.")

    @classmethod
    def validate_names(cls, names: Iterable[str]) -> None:
        """Refuse a name that is no setting, and suggest the nearest one."""
        for name in names:
            if name not in cls.model_fields:
                matches = get_close_matches(name, cls.model_fields, 1)
                hint = f"Did you mean {matches[0]}?" if matches else "`dcelib analyze --help` lists them."
                raise InputError(f"There is no setting called {name!r}. {hint}")

    @classmethod
    def get_unit(cls, name: str) -> str:
        return cls.model_fields[name].json_schema_extra["unit"]  # type: ignore[index, return-value]

    @classmethod
    def get_label(cls, name: str) -> str:
        return cls.model_fields[name].title or name

    @classmethod
    def get_group(cls, name: str) -> str:
        return cls.model_fields[name].json_schema_extra["group"]  # type: ignore[index, return-value]

    @classmethod
    def _format_validation_error(cls, name: str, value: Any, error: ValidationError) -> str:
        problems = [problem["msg"] for problem in error.errors() if problem["loc"][0] == name]
        allowed = dict.fromkeys(
            text.removeprefix("Input should be ").split(", unable")[0] for text in problems
        )
        expected = "three integers, I,J,K" if name.endswith("_voxel") else " or ".join(allowed)
        unit = f" ({cls.get_unit(name)})" if cls.get_unit(name) else ""
        return f"{name}{unit} must be {expected}; got {value!r}."

    def is_set(self, name: str) -> bool:
        """Whether a setting differs from its default."""
        return getattr(self, name) != type(self).model_fields[name].default

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes`, which reset their `ALTERNATIVES`."""
        values = self.model_dump()
        for group in ALTERNATIVES:
            if any(changes.get(name) is not None for name in group):
                values |= dict.fromkeys(group)
        if changes.get("t1") is not None:
            values |= dict.fromkeys(["vfa_flips", "vfa_tr_ms"])
        if self.mask is not None and _normalise_value("mask", (values | changes)["mask"]) != self.mask:
            values |= dict.fromkeys(["mask_label", "mask_frame"])  # they describe the previous mask
        return type(self)(**values | changes)

    @classmethod
    def merge_options(cls, file: str | Path | None = None, **options: Any) -> Self:
        """A `settings.yaml`, if any, overridden by the options that are not None. Paths become absolute."""
        cls.validate_names(options)
        given = {name: value for name, value in options.items() if value is not None}
        return (cls.load(file) if file else cls()).replace(**given).resolve_paths(Path.cwd())

    def paths(self) -> dict[str, Path]:
        """Return the input files and directories by setting. Further masks are `mask_2` and so on."""
        paths = {}
        for name in PATH_SETTINGS:
            value = getattr(self, name)
            for number, item in enumerate(value if isinstance(value, tuple) else [value], 1):
                if _is_path(name, item):
                    paths[f"{name}_{number}" if number > 1 else name] = Path(item)
        return paths

    def redact_paths(self) -> Self:
        """Return a copy without the paths, which may name the patient."""
        return self.model_copy(update={name: REDACTED for name in PATH_SETTINGS if name in self.paths()})

    def resolve_paths(self, directory: Path) -> Self:
        """Return a copy whose relative paths are made absolute, starting from `directory`."""

        def resolve(name: str, value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(resolve(name, item) for item in value)
            if not _is_path(name, value):
                return value
            # Symbolic links stay: a link's own name and siblings determine its format. Unlike pathlib,
            # os.path accepts a name such as ~scan.nii.
            return os.path.normpath(directory.absolute() / os.path.expanduser(value))  # noqa: PTH111

        return self.model_copy(update={name: resolve(name, getattr(self, name)) for name in PATH_SETTINGS})

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a `settings.yaml`; its relative paths start from its own directory."""
        path = Path(path)
        try:
            values = _read_yaml(path)
            if values.pop("format", str(FORMAT)) != str(FORMAT):
                raise InputError(
                    f"This version of dcelib reads format {FORMAT}; upgrade it to read the file."
                )
            return cls(**values).resolve_paths(path.parent)
        except OSError as error:
            raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from None
        except yaml.YAMLError as error:
            raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def to_yaml(self) -> str:
        """Return the text of a `settings.yaml`."""
        return _YAML_HEADER + yaml.safe_dump(
            {"format": FORMAT, **dict(self)}, sort_keys=False, allow_unicode=True
        )


def _is_path(name: str, value: Any) -> bool:
    if not isinstance(value, str) or value in (IN_MEMORY, REDACTED):
        return False
    return not (value in AIF_RULES if name == "aif" else name == "series" and value.startswith(DEMO_PREFIX))


def _read_yaml(path: Path) -> dict[str, Any]:
    """Every value as text: left to itself, YAML reads 010 as eight and hides a repeated name."""
    with path.open("rb") as stream:
        root = yaml.compose(stream, yaml.BaseLoader)
    if not isinstance(root, yaml.MappingNode):
        raise InputError("A settings file holds lines such as `flip: 20`, and this one does not.")
    values: dict[str, Any] = {}
    for key, node in root.value:
        name = normalise_name(str(key.value))
        if name in values:
            raise InputError(f"{name} is given twice; line {key.start_mark.line + 1} is the second.")
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise InputError(f"{name} must be one value or a plain list.")
        values[name] = (
            [item.value for item in items] if len(items) > 1 else "".join(item.value for item in items)
        )
    return values
