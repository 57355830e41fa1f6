"""How fast the dashboard answers in Chromium. Run `python benchmarks/dashboard.py` on a quiet machine.

It needs Playwright, `chromium` on PATH, and the glioblastoma scans (downloaded, or under DCELIB_DATA).
`--large` adds a 384 x 308 x 64 x 40 scan, which takes minutes to open.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import nbformat
import nibabel as nib
import numpy as np
from playwright.sync_api import Browser, Page, sync_playwright

from dcelib import Settings
from dcelib.phantoms.scan import tumour_phantom

IDLE_SELECTOR = ".dce[aria-busy=false]"
LOAD_COUNT = 3
PAUSE_S = 10  # between users, in which `dcelib dashboard` prepares the next kernel
LARGE_SHAPE = (384, 308, 64)
# Seconds from an event to the frame that paints its answer, timed in the page.
TIME_ACTION = """async ([selector, value]) => {
  const target = document.querySelector(selector), start = performance.now();
  if (target.tagName === "CANVAS") {
    const { x, y, width, height } = target.getBoundingClientRect();
    const event = { bubbles: true, clientX: x + value * width, clientY: y + height / 2 };
    for (const type of ["pointerdown", "pointerup"]) target.dispatchEvent(new PointerEvent(type, event));
  } else {
    target.value = value;
    for (const type of ["input", "change"]) target.dispatchEvent(new Event(type, { bubbles: true }));
  }
  do await new Promise(requestAnimationFrame); while (!document.querySelector(".dce[aria-busy=false]"));
  await new Promise(requestAnimationFrame);
  const alert = document.querySelector(".dce .alert.error");
  if (!alert.hidden) throw Error(alert.innerText);
  return (performance.now() - start) / 1000;
}"""
ACTIONS = [
    ("Click on a voxel", "[data-panel=compartment_maps] canvas", [0.4, 0.45, 0.5, 0.55, 0.6]),
    ("New threshold", "[name=intensity_threshold]", [0.02, 0.03, 0.04, 0.06, 0.05]),
    ("New J", "[name=compartments]", [2, 3, 4, 5, 3]),
    ("Slice slider", "[name=slice]", [2, 4, 5, 2, 3]),
    ("Frame slider", "[name=frame]", [10, 15, 20, 25, 30]),
]


@contextmanager
def run_server(*arguments: object) -> Iterator[str]:
    command = [sys.executable, *map(str, arguments), "--no-browser"]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        yield next(match[0] for line in server.stdout or [] if (match := re.search(r"http://\S+", line)))
    finally:
        server.terminate()
        server.communicate()


def open_page(browser: Browser, url: str, selector: str) -> tuple[Page, float]:
    """Return a page with an empty cache, and the seconds until `selector` is on it."""
    page = browser.new_page(viewport={"width": 1366, "height": 768})
    page.set_default_timeout(300_000)
    page.route("https://**", lambda route: route.abort())
    start = time.perf_counter()
    page.goto(url)
    page.wait_for_selector(selector)
    return page, time.perf_counter() - start


def time_first_view(browser: Browser, url: str, selector: str) -> float:
    durations_s = []
    for _ in range(LOAD_COUNT):
        time.sleep(PAUSE_S)
        page, duration_s = open_page(browser, url, selector)
        page.close()
        durations_s.append(duration_s)
    return median(durations_s)


def write_large_scan(directory: Path) -> Path:
    """Write 40 frames of the phantom, repeated to `LARGE_SHAPE`, and return its settings file."""
    phantom = tumour_phantom()
    index = np.ix_(*(np.arange(new) % old for new, old in zip(LARGE_SHAPE, phantom.shape)))
    signal = phantom.signal[..., :40].astype(np.int16)[index]
    mask = np.zeros(LARGE_SHAPE, np.uint8)
    mask[: phantom.shape[0], : phantom.shape[1], : 6 * phantom.shape[2]] = np.tile(phantom.tumour, 6)
    for name, values in [("large.nii", signal), ("mask.nii", mask)]:
        nib.save(nib.Nifti1Image(values, phantom.affine), directory / name)
    settings = Settings(series="large.nii", mask="mask.nii", frame_time=phantom.times_s[1], **phantom.stated)
    (path := directory / "settings.yaml").write_text(settings.to_yaml())
    return path


def run_benchmark(browser: Browser, directory: Path) -> None:
    sources = {"glioblastoma-1": "demo:glioblastoma-1"}
    if "--large" in sys.argv:
        sources["384 x 308 x 64 x 40"] = str(write_large_scan(directory.resolve()))
    cell = nbformat.v4.new_code_cell("import ipywidgets\nipywidgets.Button()")
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = nbformat.v4.new_notebook(cells=[cell], metadata={"kernelspec": kernel})
    nbformat.write(notebook, directory / "button.ipynb")
    with run_server("-m", "voila", directory / "button.ipynb", "--token", "--preheat_kernel=True") as url:
        baseline_s = time_first_view(browser, url, ".jupyter-button")
    print(f"| First view | Seconds | Ratio |\n|---|---|---|\n| Voila, one button | {baseline_s:.1f} | 1 |")

    with run_server("-c", "from dcelib.cli import main; main()", "dashboard", directory) as url:
        duration_s = time_first_view(browser, url, IDLE_SELECTOR)
        print(f"| `dcelib dashboard` | {duration_s:.1f} | {duration_s / baseline_s:.2f} |")
        page, _ = open_page(browser, url, IDLE_SELECTOR)
        time.sleep(PAUSE_S)
        for title, source in sources.items():
            duration_s = page.evaluate(TIME_ACTION, ["[name=series]", source])
            print(f"\n| {title} | Median (s) | Slowest (s) |\n|---|---|---|\n| Open | {duration_s:.2f} | |")
            for name, selector, values in ACTIONS:
                durations_s = [page.evaluate(TIME_ACTION, [selector, value]) for value in values]
                print(f"| {name} | {median(durations_s):.2f} | {max(durations_s):.2f} |")


if __name__ == "__main__":
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as temporary_directory:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        run_benchmark(chromium, Path(temporary_directory))
