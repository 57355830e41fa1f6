"""Every ROI voxel's concentration curve, as a table."""

from pathlib import Path

from dcelib.errors import InputError
from dcelib.results import Result
from dcelib.results.tables import build_roi_curve_table
from dcelib.tables import write_table


def write_export(result: Result, output_directory: Path) -> None:
    """Write `roi_curves.csv`, and for each ROI a table of voxels by frames."""
    if not result.rois or result.rois[0].curves is None:
        raise InputError("This result holds no voxel curves: it has no ROI, or dcelib 0.1 wrote it.", "mask")
    write_table(build_roi_curve_table(result), output_directory / "roi_curves.csv")
    header = ",".join(["i,j,k", *(f"mM_at_{time:g}_s" for time in result.times_s)]) + "\n"
    row_format = "%d,%d,%d" + ",%.7g" * len(result.times_s) + "\n"  # several times faster than pandas
    for number, roi in enumerate(result.rois, 1):
        with (output_directory / f"voxel_curves_roi{number}.csv").open("w", encoding="utf-8") as file:
            file.write(header)
            for voxel, curve in zip(roi.voxels.tolist(), roi.curves):  # type: ignore[arg-type]
                file.write((row_format % (*voxel, *curve.tolist())).replace("nan", ""))
