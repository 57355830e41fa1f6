import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import nibabel as nib
import pandas as pd
import psutil
import pytest
from click.testing import CliRunner
from distributed import LocalCluster

from dcelib import Analysis, cli, cohort, folders
from dcelib.cohort import cluster, outputs, work
from dcelib.errors import InputError
from dcelib.phantoms.scan import tumour_phantom
from dcelib.phantoms.visits import write_scan
from dcelib.tables import write_table

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
MARKUP_SUBJECT = "=<b>Zoë</b>/007"
PATIENT_DIRECTORY = "DOE_JANE_19610203"
TIMEOUT_S = 600


@pytest.fixture(scope="module")
def scheduler():
    """Its one worker is a thread of this process, which is quick and sees monkeypatches."""
    with LocalCluster(n_workers=1, processes=False, protocol="tcp://", **LOOPBACK) as local:
        yield local.scheduler_address


@pytest.fixture(scope="module")
def phantom():
    return tumour_phantom(shape=(40, 36, 3), frames=40, frame_time=6.0)


@pytest.fixture
def input_directory(tmp_path):
    return tmp_path / PATIENT_DIRECTORY


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def write_studies(phantom, input_directory):
    """Write a table with one row for each subject, whose keyword holds the cells that differ."""
    cells = write_scan(phantom, input_directory, "scan") | {"no_report": "yes"}

    def write(**subjects):
        rows = [{"subject": name, "visit": "01", **cells, **changes} for name, changes in subjects.items()]
        write_table(pd.DataFrame(rows).fillna(""), input_directory / "studies.csv")
        return input_directory / "studies.csv"

    return write


@pytest.fixture
def run_cohort(write_studies, output_directory, scheduler):
    return lambda **subjects: cohort.run(write_studies(**subjects), output_directory, scheduler)


def read_statuses(output_directory):
    return list(pd.read_csv(output_directory / "cohort.csv")["status"])


def get_result_mtimes(output_directory):
    return {path.parent.name: path.stat().st_mtime_ns for path in output_directory.glob("*/summary.json")}


def list_partial_directories(output_directory):
    return list(output_directory.glob(".*.partial-*"))


def append_text(path, text):
    with path.open("a") as stream:
        stream.write(text)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_outputs_of_successful_and_failed_studies(
    write_studies, input_directory, output_directory, scheduler, browser
):
    (input_directory / "cut.nii").write_bytes((input_directory / "scan.nii").read_bytes()[:2000])
    path = write_studies(
        cut={"series": "cut.nii"},
        absent={"mask": "nowhere.nii"},
        **{MARKUP_SUBJECT: {"mask": ""}, "007": {"no_report": "no", "group": "treated"}},
    )
    arguments = ["cohort", str(path), "--out", str(output_directory), "--scheduler", scheduler]
    invocation = CliRunner().invoke(cli.main, arguments)
    assert invocation.exit_code == 1 and "2 of 4 studies failed" in invocation.output
    assert str(input_directory / "nowhere.nii") in invocation.output

    studies = pd.read_csv(output_directory / "cohort.csv", dtype={"subject": str, "visit": str})
    assert list(studies["status"]) == ["failed", "failed", "ok", "ok"]
    assert list(studies["subject"][2:]) == [f"'{MARKUP_SUBJECT}", "007"] and set(studies["visit"]) == {"01"}
    assert "<series>" in studies["reason"][0] and "<mask> was not found" in studies["reason"][1]
    summary = json.loads((output_directory / "007_01/summary.json").read_bytes())
    assert studies["kep_fast_per_min"][3] == pytest.approx(summary["compartments"]["kep_per_min"][0])
    assert studies["motion"][3] == "none" and studies["max_displacement_mm"][3] < 1
    assert list(cohort.select_studies(studies, "no_roi").index) == [2]
    assert list(cohort.select_studies(studies, "no_roi", exclude=True).index) == [0, 1, 3]
    assert [path.parent.name for path in output_directory.glob("*/report.html")] == ["007_01"]
    assert (output_directory / "007_01/analysis.ipynb").is_file()
    files = [path for path in output_directory.rglob("*") if path.is_file()]
    assert {path.name for path in files if PATIENT_DIRECTORY.encode() in path.read_bytes()} == {
        "settings.yaml"
    }

    page = browser.new_page()
    page.goto((output_directory / "report.html").as_uri())
    page.wait_for_selector(".scatterlayer .point", state="attached")
    assert "<mask> was not found" in page.inner_text("#failed")
    assert "no_roi" in page.inner_text(f"[id='{studies['folder'][2]}']")
    links = page.locator("#studies td:first-child a").all()
    assert [link.inner_text() for link in links] == [MARKUP_SUBJECT, "007"]
    assert all((output_directory / link.get_attribute("href")).is_file() for link in links)
    visible_subjects = page.locator("#studies td:first-child:visible")
    page.select_option("#filter-code", "no_roi")
    assert visible_subjects.all_inner_texts() == [MARKUP_SUBJECT]
    page.select_option("#filter-mode", "without")
    assert visible_subjects.all_inner_texts() == ["cut", "absent", "007"]


def test_roi_table_has_a_row_for_each_roi_of_each_study(
    run_cohort, phantom, input_directory, output_directory
):
    labels = phantom.tumour.astype("uint8") * [2, 5, 5]
    nib.save(nib.Nifti1Image(labels.astype("uint8"), phantom.affine), input_directory / "labels.nii")
    studies = run_cohort(a={"group": "control"}, **{"007": {"mask": "labels.nii", "group": "treated"}})
    rois = pd.read_csv(output_directory / "rois.csv", dtype={"subject": str})
    assert rois[["subject", "group", "label", "voxel_count"]].to_numpy().tolist() == [
        ["a", "control", 1, phantom.tumour.sum()],
        ["007", "treated", 2, (labels == 2).sum()],
        ["007", "treated", 5, (labels == 5).sum()],
    ]
    assert list(studies["roi_count"]) == [1, 2]


def test_bids_dataset_gives_the_same_numbers_as_a_table(run_cohort, phantom, input_directory, scheduler):
    expected = run_cohort(a={})["ktrans_median_per_min"][0]
    root = input_directory / "dataset"
    (root / "sub-01/dce").mkdir(parents=True)
    shutil.copy(input_directory / "scan.nii", root / "sub-01/dce/sub-01_dce.nii")
    shutil.copy(input_directory / "scan_tumour.nii", root / "sub-01/dce/sub-01_label-tumour_mask.nii")
    (root / "dataset_description.json").write_text("{}")
    sidecar = {"VolumeTiming": phantom.times_s.tolist(), "FlipAngle": phantom.stated["flip"]}
    (root / "dce.json").write_text(json.dumps(sidecar))
    (root / "protocol.yaml").write_text(f"tr_ms: {phantom.stated['tr_ms']}")
    studies = cohort.run(root, root / "derivatives/dcelib", scheduler, settings=root / "protocol.yaml")
    assert (studies["subject"][0], studies["ktrans_median_per_min"][0]) == ("01", pytest.approx(expected))


def test_rerun_analyses_only_changed_or_incomplete_studies(run_cohort, output_directory):
    run_cohort(a={}, b={}, c={})
    previous = get_result_mtimes(output_directory)
    (output_directory / "c_01/maps/ktrans.nii.gz").unlink()
    (output_directory / "c_01/Desktop.ini").touch()
    assert list(run_cohort(a={}, b={"model": "tofts"}, c={})["status"]) == ["ok"] * 3
    assert {name for name, _ in get_result_mtimes(output_directory).items() - previous.items()} == {
        "b_01",
        "c_01",
    }


def test_fingerprint_follows_content_and_version(
    write_studies, input_directory, output_directory, monkeypatch
):
    (input_directory / "vfa/deep").mkdir(parents=True)
    (row,) = cohort.read_cohort(write_studies(a={"vfa": "vfa"}))
    scan = input_directory / "scan.nii"
    fingerprints = [work.create_job(row, output_directory).fingerprint]
    os.utime(scan, (1, 1))
    (input_directory / "unrelated.txt").write_text("text")
    assert work.create_job(row, output_directory).fingerprint == fingerprints[0]
    scan.write_bytes(scan.read_bytes()[:-4] + b"edit")
    os.utime(scan, (1, 1))
    fingerprints.append(work.create_job(row, output_directory).fingerprint)
    for name in ("scan.json", "scan_tumour.nii", "vfa/deep/1.dcm"):
        (input_directory / name).write_text("changed")
        fingerprints.append(work.create_job(row, output_directory).fingerprint)
    monkeypatch.setattr(work, "__version__", "99")
    fingerprints.append(work.create_job(row, output_directory).fingerprint)
    assert len(set(fingerprints)) == len(fingerprints)


def test_user_results_and_notes_are_never_replaced(run_cohort, input_directory, output_directory):
    with folders.create_directory_atomically(output_directory / "own_01") as staging:
        (staging / "summary.json").write_text("the user's")
    studies = run_cohort(a={}, own={})
    assert studies["reason"][1].startswith("own_01 holds a result that the cohort did not write")
    assert (output_directory / "own_01/summary.json").read_text() == "the user's"

    append_text(output_directory / "a_01/analysis.ipynb", "my notes")
    (input_directory / "scan_tumour.nii").touch()
    assert list(run_cohort(a={})["status"]) == ["ok"]
    assert "analysis.ipynb" in run_cohort(a={"model": "tofts"})["reason"][0]
    assert "my notes" in (output_directory / "a_01/analysis.ipynb").read_text()

    append_text(output_directory / "cohort.csv", "my annotation")
    with pytest.raises(InputError, match=r"your changes to cohort\.csv"):
        run_cohort(a={})
    assert "my annotation" in (output_directory / "cohort.csv").read_text()


def test_format_1_cohort_is_kept_as_backups(run_cohort, output_directory):
    (output_directory / "a_01").mkdir(parents=True)
    for name in (outputs.MARKER_NAME, "cohort.csv", "a_01/summary.json", "a_01/analysis.ipynb"):
        (output_directory / name).write_text("previous")
    (output_directory / "a_01" / work.STAMP_NAME).write_text('{"fingerprint": "", "files": []}')
    assert list(run_cohort(a={})["status"]) == ["ok"]
    for name in ("cohort.backup.csv", "a_01.backup/analysis.ipynb"):
        assert (output_directory / name).read_text() == "previous"


def test_second_run_into_one_directory_is_refused(run_cohort, write_studies, output_directory):
    with (
        outputs.lock_directory(output_directory, write_studies(a={})),
        pytest.raises(InputError, match="Another"),
    ):
        run_cohort(a={})
    assert not (output_directory / "cohort.csv").exists()


def test_worker_releases_each_scan(run_cohort, monkeypatch):
    write_outputs, references, is_alive = Analysis.write_outputs, [], []

    def record_and_write(analysis, directory, report):
        is_alive.extend(reference() is not None for reference in references)
        references.append(weakref.ref(analysis))
        write_outputs(analysis, directory, report)

    monkeypatch.setattr(Analysis, "write_outputs", record_and_write)
    run_cohort(a={}, b={})
    assert is_alive == [False]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "free some space"),
        (KeyError(), "Unexpected KeyError"),
    ],
)
def test_failure_while_writing_leaves_no_directory(
    run_cohort, output_directory, monkeypatch, error, expected
):
    def write_and_fail(analysis, directory, report):
        (directory / "summary.json").write_text("{")
        raise error

    monkeypatch.setattr(Analysis, "write_outputs", write_and_fail)
    assert expected in run_cohort(a={})["reason"][0]
    assert not list(output_directory.glob("*/"))


def test_worker_reports_missing_storage_and_version_mismatch(write_studies, output_directory):
    job = work.create_job(cohort.read_cohort(write_studies(a={}))[0], output_directory)
    assert "shared storage" in work.run_job(job).reason
    assert "one version" in work.run_job(replace(job, version="99")).reason


def test_invalid_arguments_are_refused_before_any_work(write_studies, input_directory, output_directory):
    with pytest.raises(InputError, match="Line 3"):
        cohort.run(write_studies(a={}, b={"flip": "steep"}), output_directory)
    with pytest.raises(InputError, match="No study"):
        cohort.run(write_studies(a={"series": "nowhere.nii"}), output_directory)
    assert not output_directory.exists()
    with pytest.raises(InputError, match="would overwrite"):
        cohort.run(shutil.copy(write_studies(a={}), input_directory / "cohort.csv"), input_directory)


def test_outliers_and_unusual_methods_get_diagnostics():
    def build_summary(ktrans, source="artery"):
        voxels = {"model": "tofts", "region": "tumour", "maps": {"ktrans": {"median": ktrans}}}
        return {"aif": {"source": source}, "voxels": voxels, "acquisition": {}, "compartments": None}

    summaries = [*map(build_summary, [0.1, 0.1, 0.1, 0.15, 2.0]), build_summary(0.1, "blind")]
    *ordinary, (outlier,), (unusual,) = outputs.compare_studies(dict(enumerate(summaries))).values()
    assert ordinary == [[]] * 4 and (outlier.code, unusual.code) == ("ktrans_outlier", "differs_from_cohort")
    assert "20 times" in outlier and "blind here, and artery in 5 of 6" in unusual


def test_no_study_is_lost_when_a_worker_process_is_killed(write_studies, output_directory):
    path = write_studies(a={}, b={}, c={})
    with LocalCluster(n_workers=2, processes=True, **LOOPBACK) as local, ThreadPoolExecutor() as pool:
        worker_pid = local.workers[0].pid
        future = pool.submit(cohort.run, path, output_directory, local.scheduler_address)
        wait_until(lambda: future.done() or len(list_partial_directories(output_directory)) == 2)
        assert not future.done(), future.result()
        psutil.Process(worker_pid).kill()
        studies = future.result(TIMEOUT_S)
    assert list(studies["status"]) == ["ok"] * 3 and studies["ktrans_median_per_min"].nunique() == 1
    assert not list_partial_directories(output_directory)
    for directory in (output_directory / name for name in studies["folder"]):
        manifest = folders.read_manifest(directory)
        assert manifest == {name: folders.compute_checksum(directory / name) for name in manifest}


def test_study_that_kills_every_worker_fails_alone(write_studies, output_directory, monkeypatch):
    def run_or_exit(job):
        if job.row.subject == "fatal":
            os._exit(1)
        return {"completed": job.row.subject}

    monkeypatch.setattr(cluster, "run_job", run_or_exit)
    monkeypatch.setattr(cluster, "MAX_ATTEMPTS", 2)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    rows, outcomes = cohort.read_cohort(write_studies(fatal={}, a={})), {}
    cluster.run_jobs([work.create_job(row, output_directory) for row in rows], outcomes.__setitem__, None, 1)
    assert "lack of memory" in outcomes[rows[0]].reason and outcomes[rows[1]] == {"completed": "a"}
    assert "OMP_NUM_THREADS" not in os.environ


@pytest.mark.skipif(sys.platform == "win32", reason="sends Ctrl-C to a process group")
def test_local_run_listens_on_loopback_and_resumes_after_ctrl_c(write_studies, output_directory, scheduler):
    path = write_studies(a={}, b={}, c={}, d={})
    # A shell's background jobs inherit an ignored SIGINT.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [
        sys.executable,
        "-c",
        f"{code}; from dcelib.cli import main; main()",
        "cohort",
        path,
        "--workers",
        "1",
    ]
    process = psutil.Popen(
        [*command, "--out", output_directory], stderr=subprocess.PIPE, start_new_session=True
    )
    try:
        wait_until(
            lambda: (
                process.poll() is not None
                or (get_result_mtimes(output_directory) and list_partial_directories(output_directory))
            )
        )
        sockets = [item for member in [process, *process.children(True)] for item in member.net_connections()]
    finally:
        os.killpg(process.pid, signal.SIGINT)
    assert b"Traceback" not in process.communicate(timeout=TIMEOUT_S)[1]
    assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}
    assert process.returncode and "failed" in read_statuses(output_directory)
    assert not list_partial_directories(output_directory)

    finished = get_result_mtimes(output_directory)
    cohort.run(path, output_directory, scheduler)
    assert read_statuses(output_directory) == ["ok"] * 4
    assert finished.items() < get_result_mtimes(output_directory).items()
