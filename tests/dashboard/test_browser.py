"""The dashboard in Chromium. Each test has its own page; test_controller.py covers what needs none."""

import json
import re
import shutil
from urllib.parse import urlsplit

import nibabel as nib
import numpy as np
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from dcelib import bundled
from dcelib.cli import main
from dcelib.report.tables import format_number
from tests.dashboard.page import DashboardPage

# Visible elements that leave the window, or whose content overflows sideways.
FIND_CLIPPED = """() => [
  ...document.querySelectorAll(".dce :is(header, nav, .side-groups, .card, .body, h2, .toolbar, footer)")
]
  .filter((element) => element.checkVisibility())
  .filter((element) => {
    const { right, bottom } = element.getBoundingClientRect();
    const isOutside = right > innerWidth + 1 || bottom > innerHeight + 1;
    return isOutside || element.scrollWidth > element.clientWidth + 1;
  })
  .map((element) => element.outerHTML.slice(0, 100))"""


@pytest.fixture
def dashboard(browser, server_url):
    dashboard = DashboardPage(browser, server_url)
    yield dashboard
    dashboard.page.goto("about:blank")  # stops its kernel
    dashboard.page.close()
    assert not dashboard.script_errors


def find_centre(mask):
    return np.argwhere(mask).mean(axis=0).round().astype(int)


def read_mask(dashboard, directory):
    return np.asarray(nib.load(dashboard.download_file("rois.nii.gz", directory)).dataobj)


def test_every_tab_fits_1024_by_650_and_uses_no_other_host(dashboard, server_url, phantom):
    dashboard.page.set_viewport_size({"width": 1024, "height": 650})
    dashboard.click_voxel(find_centre(phantom.tumour))
    dashboard.choose_option("compartments", "4")
    expect(dashboard.page.get_by_role("button", name="Reset settings")).to_be_in_viewport(ratio=1)
    expect(dashboard.page.get_by_text("Share of tumour")).to_be_in_viewport(ratio=1)
    dashboard.click_button("Visits", "tab")
    dashboard.choose_option("visit", "earlier")
    assert dashboard.get_panel("visit_maps").locator(".main-svg").count()
    for tab in dashboard.page.get_by_role("tab").all_inner_texts():
        dashboard.click_button(tab, "tab")
        assert dashboard.page.evaluate(FIND_CLIPPED) == [], tab
        assert "unexpectedly" not in dashboard.page.locator(".dce").inner_text()
    hosts = {urlsplit(url).netloc for url in dashboard.requested_urls if url.startswith("http")}
    assert hosts == {urlsplit(server_url).netloc}


def test_viewer_responds_without_requests_and_hull_selection_follows_the_hull(dashboard):
    dashboard.page.evaluate(
        "() => { window.sent = []; const send = WebSocket.prototype.send;"
        "WebSocket.prototype.send = function (data) { sent.push(data); send.call(this, data) } }"
    )
    pictures = [dashboard.get_picture()]
    for key in ["ArrowUp", "ArrowUp", "+", "o", "p", "p"]:
        dashboard.press_keys(key)
        pictures.append(dashboard.get_picture())
    x, y = dashboard.canvas.bounding_box()["x"] + 100, dashboard.canvas.bounding_box()["y"] + 100
    for button in ["left", "right"]:  # pan; window and level
        dashboard.drag_pointer([(x, y), (x + 30, y + 20)], button)
        dashboard.press_keys()
        pictures.append(dashboard.get_picture())
    assert len(set(pictures)) == len(pictures) and dashboard.page.evaluate("sent.length") == 0
    dashboard.press_keys("p", "0", "ArrowLeft", "ArrowLeft", "ArrowLeft")
    assert 0 < dashboard.page.evaluate("sent.length") <= 2  # the slice's frames, and the last frame's volume

    box, selection = dashboard.get_panel("hull").bounding_box(), dashboard.page.locator(".selection")

    def select_strip(left, right):
        corners = [(left, 0.01), (right, 0.01), (right, 0.99), (left, 0.99)]
        dashboard.drag_pointer(
            [(box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in corners]
        )
        return int(selection.locator("output").inner_text().replace(",", ""))

    left_count, right_count = select_strip(0.01, 0.5), select_strip(0.5, 0.99)
    dashboard.page.keyboard.down("Shift")
    assert select_strip(0.01, 0.5) == left_count + right_count > 2000
    dashboard.page.keyboard.up("Shift")
    dashboard.choose_option("compartments", "2")
    assert selection.is_hidden()


def test_viewer_keeps_its_size_whatever_the_result(dashboard):
    dashboard.page.set_viewport_size({"width": 1024, "height": 650})

    def measure_viewers():
        boxes = []
        for tab in ["Compartments", "Motion", "ROIs"]:
            dashboard.click_button(tab, "tab")
            boxes.append(dashboard.canvas.bounding_box())
        return boxes

    expected = measure_viewers()
    dashboard.click_button("Delete Tumour")  # no table, a colour bar and a long warning
    assert measure_viewers() == expected
    dashboard.choose_option("mask", "labels.nii.gz")  # two rows in the table
    assert measure_viewers() == expected
    dashboard.upload_files({"name": "scan.nii", "mimeType": "text/plain", "buffer": b"no image"})
    assert dashboard.alert.is_visible() and measure_viewers() == expected


def test_roi_list_is_cleared_with_the_scan(dashboard):
    dashboard.choose_option("series", "scan.nii.gz")
    assert dashboard.page.locator(".roi-list li, [name=roi] option").count() == 0


def test_grow_adds_a_lesion_and_its_notice_stays(dashboard, phantom):
    dashboard.click_button("Acquisition", "tab")
    dashboard.fill_control("seed_volume_ml", 20)
    dashboard.click_button("ROIs", "tab")
    dashboard.click_button("New ROI")
    dashboard.click_button("Grow", "radio")
    dashboard.click_voxel(find_centre(phantom.tumour))
    volume_ml = re.search(r"ROI 2\s+\S+\s+(\S+)", dashboard.get_text("roi_table"))[1]
    assert 0 < float(volume_ml) <= 20.1 and dashboard.page.locator(".alert.info").is_visible()


def test_drawing_survives_analysis_undo_and_reload_and_reproduces_the_result(dashboard, phantom, tmp_path):
    i, j, _ = find_centre(phantom.tumour)
    dashboard.click_button("ROIs", "tab")
    dashboard.click_button("Delete Tumour")
    dashboard.click_button("New ROI")
    dashboard.fill_control("slice", 2)
    dashboard.drag_square(i - 8, j - 8, 16)
    dashboard.page.mouse.wheel(0, -100)  # the next slices, while that stroke is being analysed
    dashboard.page.keyboard.press("ArrowUp")
    dashboard.drag_square(i - 8, j - 8, 16)
    dashboard.wait_until_idle()
    assert dashboard.get_control("slice").input_value() == "4"
    dashboard.click_button("Interpolate slices")
    dashboard.page.get_by_label("ROI name").fill("<b>Core</b>")
    dashboard.click_button("New ROI")
    dashboard.fill_control("brush", 1)
    for tool, length in [("Brush", 10), ("Eraser", 3)]:
        dashboard.click_button(tool, "radio")
        dashboard.drag_pointer([dashboard.get_screen_position(i + x, j + 9.5) for x in (0.5, length - 0.5)])
    dashboard.wait_until_idle()
    expected = np.zeros(phantom.shape, int)
    expected[i - 8 : i + 8, j - 8 : j + 8, 2:5] = 1
    expected[i + 3 : i + 10, j + 9, 4] = 2
    assert (read_mask(dashboard, tmp_path) == expected).all()

    dashboard.choose_option("mask", "labels.nii.gz")
    assert "Core" not in dashboard.get_text("roi_table")
    dashboard.reload_page()
    dashboard.press_keys("Control+z")
    assert re.search(r"<b>Core</b>\s+768\b.*ROI 2\s+7\b", dashboard.get_text("roi_table"), re.S)
    assert (read_mask(dashboard, tmp_path) == expected).all()

    settings = dashboard.download_file("settings.yaml", tmp_path)
    arguments = ["analyze", "--settings", str(settings), "--out", str(tmp_path / "rerun"), "--no-report"]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    cam = json.loads((tmp_path / "rerun/summary.json").read_text())["compartments"]
    dashboard.click_button("Compartments", "tab")
    for value in cam["ktrans_per_min"] + cam["kep_per_min"]:
        assert {format_number(value), format_number(value, 4)} & set(
            dashboard.get_text("compartment_table").split()
        )


def test_upload_and_form_survive_typing_and_reload_for_one_user_only(
    dashboard, browser, server_url, phantom, data_directory, tmp_path
):
    nib.save(nib.Nifti1Image(phantom.signal.astype(float), phantom.affine), scan := tmp_path / "own.nii")
    assert scan.stat().st_size > 10e6  # Jupyter's limit for one message
    dashboard.upload_files([scan, shutil.copy(data_directory / "mask.nii.gz", tmp_path / "tumour.nii.gz")])
    invalid = dashboard.page.locator("[aria-invalid=true]:visible")
    assert invalid.evaluate_all("inputs => inputs.map(input => input.name)") == [
        "frame_time",
        "tr_ms",
        "flip",
    ]
    dashboard.fill_control("frame_time", phantom.times_s[1])
    dashboard.fill_control("tr_ms", phantom.stated["tr_ms"])
    dashboard.get_control("flip").fill(str(phantom.stated["flip"]))
    dashboard.get_control("haematocrit").press_sequentially("0")  # the analysis starts, and ends mid-number
    dashboard.wait_until_idle()
    assert re.search(r"Haematocrit\s+0.42\s+assumed", dashboard.get_text("acquisition"))
    dashboard.page.keyboard.type(",39\n")
    dashboard.wait_until_idle()
    values_in_use = dashboard.get_text("acquisition")
    assert re.search(r"Haematocrit\s+0.39\s+given", values_in_use)

    dashboard.reload_page()
    assert dashboard.get_text("acquisition") == values_in_use
    assert f"of {phantom.tumour.sum():,} voxels" in dashboard.get_text("excluded")
    other = DashboardPage(browser, server_url)
    assert other.get_control("series").input_value() == "demo:phantom"
    assert "own.nii" in dashboard.get_control("series").inner_text()
    assert "own.nii" not in other.get_control("series").inner_text()
    other.page.close()

    name = "<img src=x id=injected>.nii"
    dashboard.upload_files({"name": name, "mimeType": "text/plain", "buffer": b"no image"})
    assert name in dashboard.alert.inner_text() and not dashboard.page.locator("#injected").count()
    assert dashboard.get_text("acquisition") == values_in_use


def test_plain_voila_serves_the_notebook(browser, start_server):
    notebook = bundled.DASHBOARDS / "dashboard.ipynb"
    with start_server("-m", "voila", notebook, "--no-browser", "--token", "--Voila.ip=127.0.0.1") as url:
        dashboard = DashboardPage(browser, url)
        assert "Plasma" in dashboard.get_text("compartment_table")
        dashboard.page.close()
