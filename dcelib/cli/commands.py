"""The `dcelib` command. Heavy imports wait inside each command, so that `--help` returns at once."""

import shutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dcelib import __version__, bundled, folders
from dcelib._utils.startup import configure_process, import_libraries
from dcelib.errors import InputError
from dcelib.settings import ASSUMED, DEMO_PREFIX, EXPORT_FORMATS, Settings

if TYPE_CHECKING:
    from dcelib.results import Summary

MAX_SLICE_COUNT = 10_000
PATH = click.Path(path_type=Path)


def format_option(name: str) -> str:
    """Return a setting's name as the command line spells it."""
    return "--" + name.replace("_", "-")


def append_options(message: str, settings: tuple[str, ...]) -> str:
    options = [format_option(name) for name in settings if name not in ("series", "outline")]
    return f"{message} See {', '.join(options)}." if options else message


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except InputError as error:
            raise click.ClickException(
                click.format_filename(append_options(error.message, error.settings))
            ) from None
        except OSError as error:
            raise click.ClickException(click.format_filename(str(error))) from None
        except MemoryError:
            raise click.ClickException("This scan needs more memory than is free.") from None


def add_setting_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add one option per setting. Values stay text, for `Settings` to check; None means not given."""
    for name, field in reversed(Settings.model_fields.items()):
        if name in ("series", "outline"):
            continue
        notes = [Settings.get_unit(name), f"assumed {ASSUMED[name]}" if name in ASSUMED else ""]
        notes += [f"default {field.default}"] if field.default else []
        help_text = f"{field.description} [{'; '.join(filter(None, notes))}]".removesuffix(" []")
        attributes: dict[str, Any] = {"is_flag": True} if field.annotation is bool else {"metavar": "VALUE"}
        attributes["multiple"] = name in ("mask", "mask_label")
        command = click.option(format_option(name), default=None, help=help_text, **attributes)(command)
    for option in [
        click.option("--overwrite", is_flag=True, help="Replace an earlier result in the output directory."),
        click.option(
            "--no-report", is_flag=True, help="Numbers and maps only, without the report or notebook."
        ),
        click.option("--settings", type=PATH, help="A saved settings.yaml; the other options override it."),
    ]:
        command = option(command)
    return command


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__)
def main() -> None:
    """DCE-MRI of tumours: input function, compartments, maps and a report. For research use only."""
    configure_process()


@main.command()
@click.argument("name", default="phantom")
@click.option(
    "--out", type=PATH, help="The result directory. [default results/NAME, numbered if that is taken]"
)
@add_setting_options
def demo(name: str, out: Path | None, **options: Any) -> None:
    """Analyse a demo data set.

    NAME is phantom (built in), breast, liver, or glioblastoma-1, -2 or -3 (downloaded on first use).
    """
    if out is None:
        out, number = Path("results", name), 1
        while out.exists() and not options["overwrite"]:
            number += 1
            out = Path("results", f"{name}-run{number}")
    _run_analysis(out, series=DEMO_PREFIX + name, **options)


@main.command()
@click.argument("series", required=False)
@click.option("--out", type=PATH, required=True, help="The result directory.")
@add_setting_options
def analyze(out: Path, **options: Any) -> None:
    """Analyse a scan.

    SERIES is a 4-D image, or a directory of volumes or of DICOM files. --settings can supply it.
    """
    _run_analysis(out, **options)


@main.command()
@click.argument("table", type=PATH)
@click.option("--out", type=PATH, required=True, help="The cohort's directory. Current results are kept.")
@click.option("--scheduler", metavar="ADDRESS", help="A Dask scheduler, whose workers see the same files.")
@click.option("--workers", type=click.IntRange(1), help="Processes on this machine. [default one per core]")
@click.option("--settings", type=PATH, help="A settings.yaml that supplies the defaults of every study.")
def cohort(table: Path, out: Path, scheduler: str | None, workers: int | None, settings: Path | None) -> None:
    """Analyse each row of a CSV or Excel TABLE, or each study of a BIDS dataset.

    Its columns are subject, visit, series and any option of `analyze`. Paths are relative to the table.
    """
    import_libraries("dcelib.cohort")
    from dcelib.cohort import run

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    failed = run(table, out, scheduler, workers, settings=settings)["status"] == "failed"
    click.echo(f"Analysed: {(~failed).sum()} of {len(failed)}\nReport: {out / 'report.html'}")
    if failed.any():
        raise InputError(f"{failed.sum()} of {len(failed)} studies failed. cohort.csv gives each reason.")


def _parse_slices(text: str) -> list[int]:
    """Parse 3,5,8-10."""
    bounds = [[int(end) for end in part.split("-", 1)] for part in text.replace(",", " ").split()]
    if not bounds or any(not 0 <= ends[-1] - ends[0] < MAX_SLICE_COUNT for ends in bounds):
        raise ValueError(f"expected indices or increasing ranges, such as 3,5,8-10; got {text!r}.")
    return [index for ends in bounds for index in range(ends[0], ends[-1] + 1)]


@main.command()
@click.argument("result", type=PATH)
@click.option("--format", required=True, type=click.Choice(EXPORT_FORMATS, case_sensitive=False))
@click.option("--out", type=PATH, required=True, help="The export's directory.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier export in that directory.")
@click.option("--source", type=PATH, help="dicom: the DICOM scan, where it has moved since the analysis.")
@click.option("--subject", help="bids: the subject's label. [default 01]")
@click.option("--session", help="bids: the session's label.")
@click.option("--maps", metavar="NAMES", help="figures: the maps to draw, such as ktrans,ve.")
@click.option(
    "--slices", type=_parse_slices, metavar="LIST", help="figures: slices from 0, such as 3,5,8-10."
)
@click.option(
    "--limits",
    type=(str, float, float),
    multiple=True,
    metavar="MAP LOW HIGH",
    help="figures: a map's colour limits.",
)
def export(result: Path, format: str, out: Path, overwrite: bool, **options: Any) -> None:
    """Export a RESULT directory as DICOM, BIDS, figures or voxel curves.

    For BIDS, RESULT can also be a cohort's directory.
    """
    import_libraries("dcelib.writers")
    from dcelib.writers import export_result

    options["maps"] = (options["maps"] or "").replace(",", " ").lower().split()
    options["limits"] = {name.lower(): (low, high) for name, low, high in options["limits"]}
    export_result(
        result, format, out, overwrite=overwrite, **{name: value for name, value in options.items() if value}
    )
    click.echo(click.format_filename(f"Exported: {out}"))


@main.command()
@click.argument("path", type=PATH)
@click.option("--series-number", type=int, help="The DICOM series to read, where a directory holds several.")
def inspect(path: Path, series_number: int | None) -> None:
    """Show what a scan's files state, and where each value comes from."""
    from dcelib import readers

    click.echo(readers.describe(path, series_number))


@main.command()
@click.argument("directory", type=PATH, default=".")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), help="[default 8866, or a free one if that is taken]")
@click.option("--no-browser", is_flag=True, help="Only print the link.")
def dashboard(directory: Path, host: str, port: int | None, no_browser: bool) -> None:
    """Start the dashboard and print its link, token included.

    It opens scans and results under DIRECTORY, by default the current one, and nothing outside it.
    """
    from dcelib.cli.server import serve

    serve(directory, host, port, browser=not no_browser)


@main.command()
@click.argument("directory", type=PATH)
@click.option("--student", is_flag=True, help="Leave out the answers to the exercises.")
def notebooks(directory: Path, student: bool) -> None:
    """Copy the notebooks into DIRECTORY, for JupyterLab or papermill. Files already there are kept."""
    directory.mkdir(parents=True, exist_ok=True)
    for notebook in sorted(bundled.NOTEBOOKS.glob("*.ipynb")):
        copy = directory / notebook.name
        if copy.exists():
            click.echo(f"{copy} (kept as it is)")
        elif student:
            import nbformat

            from dcelib.course import remove_solutions

            nbformat.write(remove_solutions(nbformat.read(notebook, 4)), copy)
            click.echo(copy)
        else:
            click.echo(shutil.copyfile(notebook, copy))


def _run_analysis(out: Path, settings: Path | None, no_report: bool, overwrite: bool, **options: Any) -> None:
    # A scheduler's SIGTERM then unwinds as Ctrl-C does, and leaves no partial directory.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    merged = Settings.merge_options(
        settings, **{name: value for name, value in options.items() if value != ()}
    )
    if merged.series is None:
        raise InputError("No scan was given: name its file or directory, as in `dcelib analyze scan.nii.gz`.")
    with folders.create_directory_atomically(out, overwrite, merged.paths().values()) as staging_directory:
        import_libraries("dcelib.pipeline.analysis")
        from dcelib.pipeline.analysis import Analysis
        from dcelib.pipeline.result_notebook import write_notebook

        analysis = Analysis(merged)
        analysis.write_outputs(staging_directory, not no_report)
        summary = analysis.summary()
        del analysis  # frees the scan before the notebook loads the result
        if not no_report:
            write_notebook(staging_directory, execute=True)
    _print_summary(summary)
    click.echo(click.format_filename(f"Results: {out}" if no_report else f"Report: {out / 'report.html'}"))


def _print_summary(summary: Summary) -> None:
    from dcelib.results.summary import format_setting

    if (motion := summary["motion"]) and motion["corrected"]:
        click.echo(f"Motion: up to {motion['max_displacement_mm']:.1f} mm, corrected ({motion['method']})")
    click.echo(f"Input function: {summary['aif']['source']}")
    for roi in summary["rois"]:
        maps = roi["voxels"]["maps"]
        formats = {"ktrans": ", median Ktrans {:.3g} /min", "ve": ", median ve {:.3g}"}
        medians = "".join(text.format(maps[name]["median"]) for name, text in formats.items() if name in maps)
        click.echo(f"{roi['name']}: {roi['voxel_count']:,} voxels{medians}")
        if cam := roi["compartments"]:
            for name, ktrans, kep in zip(cam["names"], cam["ktrans_per_min"], cam["kep_per_min"]):
                click.echo(f"  {name + ':':9} Ktrans {ktrans:.3g} /min, kep {kep:.3g} /min")
    values = summary["acquisition"].items()
    if assumed := [
        f"{name} {format_setting(name, entry['value'])}"
        for name, entry in values
        if entry["source"].startswith("assumed")
    ]:
        click.echo(f"Assumed: {', '.join(assumed)}")
    for item in summary["diagnostics"]:
        if item["severity"] != "info":
            click.echo(f"Warning: {append_options(item['message'], item['settings'])}")
    if summary["credit"]:
        click.echo(summary["credit"])
