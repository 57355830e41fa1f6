"""The dashboard's Python half, driven by the page's own requests."""

import inspect
import io
import re
import shutil
import zipfile
from concurrent.futures import Future
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from threading import Event, Thread

import numpy as np
import pooch
import pytest
from markupsafe import Markup

from dashboards.panels import drawing
from dashboards.panels.controller import Controller
from dashboards.panels.panel import WEB_DIRECTORY
from dcelib import Analysis, InputError, Settings, datasets, load_result
from dcelib.phantoms.scanner import SCENARIOS, simulate_scan
from dcelib.roi.run_length import encode_outlines
from dcelib.study import Roi
from tests.readers import dicom_writer

TIMEOUT_S = 300
PANEL_NAMES = re.findall(r"def render_(\w+)\(scene", "".join(
    (WEB_DIRECTORY.parent / "panels" / name).read_text("utf-8") for name in ("views.py", "visits.py")
))  # fmt: skip


class Client:
    """Stands in for the page: it keeps the last message of each type, and each panel's content."""

    def __init__(self, directory, client_key="key"):
        self.messages, self.panels, self._replies, self._ids = {}, {}, {}, count()
        self.controller = Controller(directory, self._receive_message)
        self.send_request("connect", client_key=client_key)

    def _receive_message(self, message):
        self.messages[message["type"]] = message
        self.panels |= message.get("contents", {})
        if message["type"] == "reply":
            self._replies[message["id"]].set_result(message["value"])

    def send_request(self, type, wait=True, **parameters):
        self.messages.pop("alert", None)
        reply = self._replies[request_id := next(self._ids)] = Future()
        self.controller.handle_request({"id": request_id, "type": type, **parameters})
        if wait:
            self.controller.session.worker.submit(int).result(TIMEOUT_S)
        return reply.result(TIMEOUT_S)

    def set_values(self, **values):
        for name, value in values.items():
            self.send_request("set_setting", wait=False, name=name, value=str(value))
        self.controller.session.worker.submit(int).result(TIMEOUT_S)

    def upload_files(self, *paths):
        batch = self.send_request("begin_upload", byte_count=1)
        for path in paths:
            self.send_request("upload_chunk", batch=batch, name=path.name, data=path.read_bytes())
        self.send_request("finish_upload", batch=batch)

    def draw_roi(self, mask, name="Drawn"):
        rois = [{"name": name, "label": 1, "runs": drawing.encode_mask(mask)}]
        self.send_request("set_rois", grid_id=self.messages["grid"]["grid"]["id"], rois=rois)

    def get_panel(self, name):
        self.send_request("show_panels", names=[name])
        return self.panels[name]

    def get_text(self, name):
        return Markup(self.get_panel(name)["html"].replace("<t", " <t")).striptags()

    @property
    def result(self):
        return self.controller.session.result

    @property
    def alert(self):
        return self.messages.get("alert", {}).get("text", "")


@pytest.fixture
def client(data_directory):
    return Client(data_directory)


@pytest.fixture
def acquisition(phantom):
    return {
        "frame_time": phantom.times_s[1],
        "tr_ms": phantom.stated["tr_ms"],
        "flip": phantom.stated["flip"],
    }


@pytest.fixture
def partial_mask(phantom):
    return phantom.tumour & (np.arange(phantom.shape[2]) < 4)


def assert_panels_render(client):
    client.send_request("show_panels", names=PANEL_NAMES)
    assert set(client.panels) == set(PANEL_NAMES)
    assert not [content for content in client.panels.values() if "unexpectedly" in content.get("html", "")]


def test_declared_requests_match_the_handlers():
    source = (WEB_DIRECTORY / "messages.d.ts").read_text("utf-8").partition("interface Requests")[2]
    declared = {
        name: re.findall(r"(\w+):", parameters)
        for name, parameters in re.findall(r"^  (\w+): \[(object|\{.*\}),", source, re.M)
    }
    handlers = {name[3:]: method for name, method in vars(Controller).items() if name.startswith("on_")}
    assert declared == {
        name: list(inspect.signature(method).parameters)[1:] for name, method in handlers.items()
    }


def test_superseded_result_is_never_published_and_unaffected_stages_are_reused(client):
    session, first = client.controller.session, client.controller.session.analysis
    is_running, is_superseded, counts = Event(), Event(), []
    session._on_change = lambda: counts.append(session.result.compartments.compartments)

    def block_in_last_stage(text, _):
        if text == "Collecting the result":
            is_running.set()
            is_superseded.wait(TIMEOUT_S)

    session._on_progress = block_in_last_stage
    client.send_request("set_setting", wait=False, name="compartments", value="2")
    assert is_running.wait(TIMEOUT_S)
    client.send_request("set_setting", wait=False, name="compartments", value="4")
    assert client.messages["state"]["status"] == "computing"
    is_superseded.set()
    session.worker.submit(int).result()
    assert 2 not in counts and counts[-1] == 4
    assert session.analysis.study is first.study and session.analysis.maps is first.maps


def test_failed_setting_shows_no_old_number_and_can_be_undone(client):
    table = client.get_text("compartment_table")
    client.set_values(baseline_frames=10_000)
    assert client.messages["state"]["status"] == "failed" and client.alert
    assert client.get_text("compartment_table") == "No result for these settings."
    assert_panels_render(client)
    client.send_request("undo_edit")
    assert client.get_text("compartment_table") == table


def test_reset_keeps_the_drawing_and_acquisition_but_no_value_set_while_loading(
    client, acquisition, partial_mask
):
    client.send_request("open_source", wait=False, source="scan.nii.gz")
    client.set_values(compartments=2)
    assert set(client.messages["alert"]["settings"]) == set(acquisition)
    client.draw_roi(partial_mask)  # the scan is on screen although it cannot be analysed yet
    client.set_values(**acquisition)
    client.send_request("reset_settings")
    assert client.result.settings.compartments == "auto" and (client.result.tumour == partial_mask).all()
    client.send_request("undo_edit")
    assert client.result.settings.compartments == 2
    client.send_request("redo_edit")
    assert client.result.settings.compartments == "auto" and not client.messages["state"]["can_redo"]


def test_undo_restores_a_drawing_after_a_second_scan(client, data_directory, partial_mask):
    client.draw_roi(partial_mask)
    old_grid_id = client.messages["grid"]["grid"]["id"]
    client.upload_files(data_directory / "scan.nii.gz")
    client.send_request("set_rois", grid_id=old_grid_id, rois=[])
    assert "previous scan" in client.alert
    client.send_request("undo_edit")
    (roi,) = client.messages["rois"]["rois"]
    assert (roi["name"], roi["runs"]) == ("Drawn", drawing.encode_mask(partial_mask))


@pytest.mark.parametrize("order", ["together", "settings first", "settings last", "zip"])
def test_uploaded_settings_restore_form_and_drawing(
    order, data_directory, acquisition, partial_mask, tmp_path
):
    outline = encode_outlines([Roi(1, "Core", partial_mask)])
    settings = Settings(series=r"C:\data\renamed.nii.gz", outline=outline, compartments=2, **acquisition)
    (file := tmp_path / "settings.yaml").write_text(settings.to_yaml())
    scan = shutil.copy(data_directory / "scan.nii.gz", tmp_path / "scan.nii.gz")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for path in (file, scan):
            archive.write(path, f"study/{path.name}")
    batches = {
        "together": [[file, scan]],
        "settings first": [[file], [scan]],
        "settings last": [[scan], [file]],
        "zip": [[tmp_path / "all.zip"]],
    }
    client = Client(data_directory)
    for batch in batches[order]:
        client.upload_files(*batch)
    assert client.result.settings.replace(series=None) == settings.replace(series=None)
    assert client.result.rois[0].name == "Core"


def test_mask_uploaded_before_its_scan_is_used_until_uploads_are_deleted(client, data_directory, acquisition):
    client.upload_files(data_directory / "labels.nii.gz")
    client.upload_files(data_directory / "scan.nii.gz")
    client.set_values(**acquisition)
    assert [roi.label for roi in client.result.rois] == [1, 2]
    client.send_request("delete_uploads")
    assert client.controller.workspace.list_files() == []
    assert client.result.settings.series == "demo:phantom" and not client.messages["state"]["can_undo"]


def test_each_model_draws_its_own_fit_with_residuals(client, phantom):
    voxel = np.argwhere(phantom.tumour)[1000]
    client.send_request("select_voxel", voxel=voxel.tolist())
    fits = []
    for model in ["tofts", "extended_tofts", "patlak", "2cum", "2cxm"]:
        client.set_values(model=model)
        measured, fit, residual = (series["y"] for series in client.get_panel("model_fit")["series"])
        np.testing.assert_allclose(measured - fit, residual, atol=1e-6)
        r_squared = 1 - np.sum(residual**2) / np.sum((measured - measured.mean()) ** 2)
        assert r_squared == pytest.approx(client.result.maps["r_squared"].values[tuple(voxel)], abs=0.01)
        fits.append(fit.tobytes())
    assert len(set(fits)) == 5


def test_table_states_its_intervals_and_excluded_voxels_are_named(client):
    shares = re.findall(r"(\d+)% ", client.get_text("compartment_table"))[:3]
    assert "95% intervals" in client.get_text("compartment_table")
    client.set_values(intensity_threshold=0.6)
    included = client.result.compartments.included
    assert included.mean() < 0.8
    new_shares = re.findall(r"(\d+)% ", client.get_text("compartment_table"))[:3]
    assert list(map(int, new_shares)) == pytest.approx(list(map(int, shares)), abs=8)
    for is_included in (True, False):
        client.send_request(
            "select_voxel", voxel=client.result.rois[0].voxels[included == is_included][0].tolist()
        )
        assert ("Excluded" in client.get_text("voxel_title")) != is_included
    client.set_values(intensity_threshold=0.05, method="paper")
    has_intervals = bool(re.search(r"\(\S+ to \S+\)", text := client.get_text("compartment_table")))
    assert ("95% intervals" in text) == has_intervals


def test_visits_list_every_differing_setting_and_each_sides_warnings(client):
    client.send_request("add_visit", source="earlier")
    client.set_values(aif_scale="measured", dose=1)
    client.send_request("add_visit", source="")
    warnings = client.result.summary()["warnings"]
    client.send_request("open_source", source="demo:phantom")
    client.set_values(intensity_threshold=0.3)
    assert client.get_text("visit_list") == "A earlier × B phantom × C phantom (on screen)"
    text = client.get_text("visit_cautions")
    for row in ["Intensity threshold 0.05 0.05 0.3", "Dose 0.1 1 0.1", "Compartments, J 2 auto auto"]:
        assert row in text
    assert warnings and all(f"B: {warning[:30]}" in text for warning in warnings)
    assert "Volume" in client.get_text("visit_table")
    assert_panels_render(client)


def test_reload_restores_history_and_visits_for_the_same_key_only(data_directory, monkeypatch, tmp_path):
    monkeypatch.setenv("DCELIB_WORKSPACES", str(tmp_path))
    first = Client(data_directory)
    first.set_values(compartments=2)
    first.send_request("add_visit", source="earlier")
    second, other = Client(data_directory), Client(data_directory, "other key")
    assert second.result.settings.compartments == 2 and second.messages["state"]["can_undo"]
    assert "earlier" in second.get_text("visit_list") and "earlier" not in other.get_text("visit_list")
    assert other.result.settings.compartments == "auto"


def test_downloads_hold_no_path_and_the_result_opens_without_its_scan(
    client, data_directory, acquisition, tmp_path
):
    client.send_request("open_source", source="scan.nii.gz")
    client.set_values(mask="labels.nii.gz", **acquisition)
    contents = [client.send_request("download_file", name="report.html")]
    for name in ["bids.zip", "result.zip"]:
        (tmp_path / name).write_bytes(client.send_request("download_file", name=name))
        with zipfile.ZipFile(tmp_path / name) as archive:
            contents += [member.encode() + archive.read(member) for member in archive.namelist()]
    assert len(contents) > 20 and not any(b"DOE_JANE" in content for content in contents)

    client.send_request("select_roi", name=(name := client.result.rois[1].name))
    table = client.get_text("compartment_table")
    second_client = Client(tmp_path / "absent")
    second_client.upload_files(tmp_path / "result.zip")
    second_client.send_request("select_roi", name=name)
    assert (
        second_client.get_text("compartment_table") == table
        and second_client.controller.session.analysis is None
    )
    second_client.send_request("select_voxel", voxel=second_client.result.rois[1].voxels[0].tolist())
    assert_panels_render(second_client)
    second_client.set_values(compartments=2)
    assert "read-only" in second_client.alert
    with zipfile.ZipFile(
        io.BytesIO(second_client.send_request("download_file", name="result.zip"))
    ) as archive:
        archive.extractall(tmp_path / "again")
    assert load_result(tmp_path / "again").summary() == client.result.summary()


def test_cohort_steps_through_the_studies_with_one_diagnostic(data_directory, tmp_path):
    for name in "abc":
        shutil.copytree(data_directory / "earlier", tmp_path / name)
    rows = [
        "subject,visit,folder,diagnostic_codes,reason",
        "a,1,a,x y,",
        "b,1,b,y,",
        "c,1,c,x,",
        "d,1,,,No scan.",
    ]
    (tmp_path / "cohort.csv").write_text("\n".join(rows))
    client = Client(tmp_path)
    client.send_request("open_source", source="cohort.csv")
    assert "failed: No scan." in client.get_text("cohort")
    client.send_request("filter_cohort", code="x")
    for expected in ["a, 1 1 of 2 with x", "c, 1 2 of 2 with x", "a, 1 1 of 2 with x"]:
        client.send_request("step_cohort", step=1)
        assert client.get_text("cohort_bar").endswith(expected)
    assert client.messages["state"]["values"]["model"] == "patlak"
    client.send_request("reanalyse_result")
    assert client.controller.session.analysis.settings.model == "patlak"


def test_grow_returns_the_lesion_and_blocks_match_the_series(client, phantom):
    seed = np.argwhere(phantom.tumour).mean(axis=0).round().astype(int).tolist()
    grown = drawing.decode_mask(client.send_request("grow_region", voxel=seed), phantom.shape)
    assert (grown & phantom.tumour).sum() > 0.65 * (grown | phantom.tumour).sum()
    for axis, expected in [(3, phantom.signal[..., 5]), (0, phantom.signal[5])]:
        block = client.send_request("get_block", variant="corrected", axis=axis, index=5)
        assert np.corrcoef(block, expected.ravel("F"))[0, 1] > 0.9999


def test_interpolation_joins_outlines_that_do_not_overlap():
    x, y = np.indices((50, 30))
    discs = np.stack([np.hypot(x - 8 - 7 * k, y - 15) < 4 + k for k in range(5)], axis=-1)
    filled = drawing.interpolate_slices(discs * (np.arange(5) % 4 == 0), 2)
    assert (filled ^ discs).sum() < 0.1 * discs[..., 1:4].sum()
    with pytest.raises(InputError, match="no empty slice"):
        drawing.interpolate_slices(discs, 2)


def test_moving_scan_shows_motion_figures(tmp_path):
    study = simulate_scan(0, **SCENARIOS["drift"] | {"frame_time": 10})
    Analysis(series=study, compartments="none").save(tmp_path / "moving", report=False)
    client = Client(tmp_path)
    client.send_request("open_source", source="moving")
    assert client.get_text("motion_summary").startswith("Corrected")
    assert client.get_panel("displacement")["kind"] == client.get_panel("time_cuts")["kind"] == "figure"
    assert_panels_render(client)


def test_public_demo_is_downloaded_once_from_a_local_server(client, real_data, monkeypatch, tmp_path):
    (served := tmp_path / "served").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.delenv("DCELIB_DATA")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setitem(datasets.DATASETS["breast"], "url", f"http://127.0.0.1:{server.server_port}/")
        client.send_request("open_source", source="demo:breast")
        assert "Could not download" in client.alert and client.result is None
        (served / "invivo.mat").symlink_to(real_data / "breast/invivo.mat")
        client.set_values(motion="none")
        assert client.messages["grid"]["grid"]["shape"] == [192, 192, 1]
        server.shutdown()
    assert datasets.load("breast").shape == client.result.geometry.shape  # from the cache
    assert_panels_render(client)


def test_zipped_dicom_opens_and_exports_as_dicom(client, small_phantom, tmp_path):
    signal = small_phantom.signal.astype(np.int16)
    tags = {"RepetitionTime": 4, "FlipAngle": 25, "FrameOfReferenceUID": f"{dicom_writer.STUDY_UID}.99"}
    dicom_writer.save_images(
        tmp_path / "scan",
        dicom_writer.create_slices(signal, small_phantom.affine, small_phantom.times_s, **tags),
    )
    client.upload_files(Path(shutil.make_archive(tmp_path / "DOE_JANE", "zip", tmp_path, "scan")))
    assert client.result.geometry.shape == small_phantom.shape
    assert client.result.times_s == pytest.approx(small_phantom.times_s, abs=1e-3)
    with zipfile.ZipFile(io.BytesIO(client.send_request("download_file", name="dicom.zip"))) as archive:
        assert "ktrans.dcm" in archive.namelist()
    assert b"series: .\n" in client.send_request("download_file", name="settings.yaml")
    assert_panels_render(client)


def test_cohort_of_release_0_1_opens_and_compares():
    client = Client(Path(__file__).parents[1] / "released/format1")
    client.send_request("open_source", source="cohort.csv")
    client.send_request("step_cohort", step=1)
    assert client.result.version == "0.1.0" and "store no hull" in client.get_text("hull")
    client.send_request("add_visit", source="demo:phantom")
    assert_panels_render(client)


def test_overlapping_rois_download_as_a_mask_that_opens_again(client, phantom, partial_mask, tmp_path):
    runs = [drawing.encode_mask(mask) for mask in (phantom.tumour, partial_mask)]
    rois = [{"name": name, "label": label, "runs": each} for name, label, each in zip("ab", (1, 2), runs)]
    client.send_request("set_rois", grid_id=client.messages["grid"]["grid"]["id"], rois=rois)
    (mask := tmp_path / "rois.nii.gz").write_bytes(client.send_request("download_file", name="rois.nii.gz"))
    client.upload_files(mask)
    assert client.result.settings.outline is None
    assert [drawing.encode_mask(roi.to_mask(phantom.shape)) for roi in client.result.rois] == runs


def test_drawing_from_another_grid_fails_without_an_old_result(client, tmp_path):
    outline = encode_outlines([Roi(1, "Tumour", np.ones((2, 2, 2), bool))])
    (file := tmp_path / "settings.yaml").write_text(
        Settings(series="demo:phantom", outline=outline).to_yaml()
    )
    client.upload_files(file)
    assert client.result is None and "drawn on a grid of (2, 2, 2)" in str(client.controller.session.failure)
