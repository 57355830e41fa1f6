"""A methods paragraph, generated from what ran."""

from dcelib.population import CURVES
from dcelib.results import Result, ResultSource
from dcelib.results.summary import format_setting
from dcelib.settings import Settings
from dcelib.voxels import MODELS

__all__ = ["describe_aif_source", "describe_model", "list_references", "write_methods"]

REFERENCES = {
    "Chen 2011": "Chen L, et al. IEEE Trans Med Imaging 2011. doi:10.1109/TMI.2011.2160276",
    "Lin 2012": "Lin YC, et al. Magn Reson Med 2012. doi:10.1002/mrm.24144",
    "Parker 2006": "Parker GJM, et al. Magn Reson Med 2006;56:993-1000.",
    "Georgiou 2019": "Georgiou L, et al. Magn Reson Med 2019;81:1955-1963.",
    "McGrath 2009": "McGrath DM, et al. Magn Reson Med 2009;61:1173-1184.",
    "Sourbron and Buckley 2013": "Sourbron SP, Buckley DL. NMR Biomed 2013;26:1004-1027.",
    "Yankeelov 2005": "Yankeelov TE, et al. Magn Reson Imaging 2005;23:519-529.",
}
AIF_SOURCES = {
    "artery": "measured in an artery, found automatically by purity (Lin 2012), timing and geometry",
    "mask": "measured in the voxels given",
    "file": "supplied with the scan",
    "blind": "estimated without an artery, from the scan's other enhancing voxels",
    "parker": "a population curve (Parker 2006)",
    "georgiou": "a population curve (Georgiou 2019)",
    "preclinical": "a preclinical population curve (McGrath 2009)",
}


def describe_aif_source(source: ResultSource) -> str:
    """Return where the input function came from, as a phrase that follows "was"."""
    result = source.result
    codes = {diagnostic.code for diagnostic in result.diagnostics}
    if "aif_from_vein" in codes:
        return "derived from a vein, with its dispersion removed"
    if "aif_fitted_with_vein" in codes:
        return "fitted to an artery and a vein together"
    if result.input_function.source == "population":
        return AIF_SOURCES[result.settings.aif if result.settings.aif in CURVES else "parker"]
    return AIF_SOURCES[result.input_function.source]


def describe_model(result: Result) -> str:
    """Return the voxel model's name with its citation."""
    if result.settings.model == "reference_region":
        return "reference-region model (Yankeelov 2005)"
    return f"{MODELS[result.settings.model].title} model (Sourbron and Buckley 2013)"


def write_methods(source: ResultSource) -> str:
    """Return the methods of a result as plain text, with its versions and each assumed value.

    Parameters
    ----------
    source : Result or Analysis

    Examples
    --------
    >>> write_methods(dcelib.Analysis(series="demo:phantom"))[:21]
    'The series (75 frames'
    """
    result = source.result
    summary = result.summary()
    versions = ", ".join(f"{name} {version}" for name, version in result.library_versions.items())
    grid = " × ".join(f"{size:.3g}" for size in result.geometry.voxel_mm)
    sentences = [
        f"The series ({len(result.times_s)} frames, voxels of {grid} mm) was analysed with dcelib "
        f"{result.version}" + (f" ({versions})." if versions else "."),
        _describe_motion(result),
    ]
    if "flip" in result.acquisition:
        sentences.append(
            "Signal was converted to concentration with the spoiled gradient-echo equation, from "
            f"{len(result.baseline_frames)} baseline frame{'s' * (len(result.baseline_frames) > 1)}"
            + (", with flip angles corrected by a B1 map." if result.settings.b1 else ".")
        )
    for prefix, is_assumed in (("Acquisition values were", False), ("Assumed values were", True)):
        values = [
            f"{name if name[1].isupper() else name[0].lower() + name[1:]} {format_setting(key, value)}"
            + (f" ({origin})" if isinstance(value, str) and origin.startswith("fitted") else "")
            for key, (value, origin) in result.acquisition.items()
            if key in Settings.model_fields and origin.startswith("assumed") == is_assumed
            for name in [Settings.get_label(key)]
        ]
        sentences.append(f"{prefix}: {'; '.join(values)}." if values else "")
    if "ktrans" not in result.stored_maps:
        return " ".join(
            filter(None, [*sentences, "Only enhancement was mapped; no kinetic model was fitted."])
        )

    is_reference_model = result.settings.model == "reference_region"
    subject = "The input function of the compartment analysis" if is_reference_model else "The input function"
    sentences.append(f"{subject} was {describe_aif_source(result)}.")
    if (scale := summary["aif"].get("scale")) and scale["evidence"] and abs(scale["factor"] - 1) >= 0.005:
        evidence = ", ".join(
            entry["name"].replace("_", " ") for entry in scale["evidence"] if entry["weight"]
        )
        sentences.append(
            f"Calibration scaled its tail by {scale['factor']:.3g} (SD {scale['relative_sd']:.0%}; "
            f"evidence: {evidence})."
        )
    if result.seed_voxel:
        sentences.append("The tumour was segmented by region growing from one voxel.")
    sentences.append(
        f"The {describe_model(result)} was fitted to each voxel by constrained least squares, "
        f"{'with' if summary['voxels']['delay_fitted'] else 'without'} an arrival delay."
    )
    if any(roi.compartments for roi in result.rois):
        variant = "as published" if result.settings.method == "paper" else "fitted under the kinetic model"
        choice = "chosen by description length" if result.settings.compartments == "auto" else "fixed"
        sentences.append(
            f"Compartments were separated by convex analysis of mixtures (CAM-CM; Chen 2011), {variant}, "
            f"with their number {choice}."
        )
    return " ".join(filter(None, sentences))


def list_references(text: str) -> list[str]:
    """Return the works that `text` cites."""
    return [reference for citation, reference in REFERENCES.items() if citation in text]


def _describe_motion(result: Result) -> str:
    motion = result.summary().get("motion")
    if not motion or result.settings.motion == "none":
        return "Motion was not corrected."
    if not motion["corrected"]:
        return "No motion was detected, and the frames were not resampled."
    return (
        f"Motion of up to {motion['max_displacement_mm']:.1f} mm was corrected by {motion['method']} "
        "registration to the position before contrast."
    )
