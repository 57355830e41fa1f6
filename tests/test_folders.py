import errno
import hashlib
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from dcelib import folders
from dcelib.errors import InputError

posix_only = pytest.mark.skipif(os.name != "posix", reason="uses POSIX modes, links or signals")


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "deep" / "result"


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_result(output_directory, text, **options):
    with folders.create_directory_atomically(output_directory, **options) as staging:
        write_files(staging, {"summary.json": text, "maps/ktrans.json": text})


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def test_result_is_replaced_only_with_overwrite(output_directory):
    write_result(output_directory, "first")
    with pytest.raises(InputError, match="already holds a result") as raised:
        write_result(output_directory, "second")
    assert "overwrite" in raised.value.settings
    assert (output_directory / "summary.json").read_text() == "first"
    write_result(output_directory, "third", overwrite=True)
    checksum = hashlib.sha256(b"third").hexdigest()
    assert folders.read_manifest(output_directory) == {"summary.json": checksum, "maps/ktrans.json": checksum}
    assert list(output_directory.parent.iterdir()) == [output_directory]


@pytest.mark.parametrize(
    "names",
    [
        ["notes.txt"],
        [".notes"],
        ["maps/my_roi.json", "maps/my_roi.nii.gz"],
        ["maps/ve.json"],
        ["maps/ktrans.json"],
        ["summary.json"],
    ],
)
def test_overwrite_refuses_added_or_edited_files(output_directory, names):
    write_result(output_directory, "first")
    write_files(output_directory, dict.fromkeys(names, "edits"))
    expected = read_files(output_directory)
    with pytest.raises(InputError, match=", ".join(names)):
        write_result(output_directory, "second", overwrite=True)
    assert read_files(output_directory) == expected


def test_file_added_during_run_is_kept(output_directory):
    write_result(output_directory, "first")
    with (
        pytest.raises(InputError, match=r"notes\.txt"),
        folders.create_directory_atomically(output_directory, True),
    ):
        write_files(output_directory, {"notes.txt": "notes"})
    assert (output_directory / "notes.txt").read_text() == "notes"


def test_file_manager_files_move_to_replacement(output_directory):
    names = [
        "Desktop.ini",
        "maps/Thumbs.db",
        "._summary.json",
        ".ipynb_checkpoints/analysis-checkpoint.ipynb",
    ]
    write_files(output_directory, dict.fromkeys(names, "kept"))
    write_result(output_directory, "first")
    write_result(output_directory, "second", overwrite=True)
    assert {name for name, text in read_files(output_directory).items() if text == "kept"} == set(names)


def test_format_1_result_is_backed_up_and_added_files_are_refused(output_directory):
    previous = {
        "summary.json": "{}",
        "analysis.ipynb": "notes",
        "maps/ktrans.nii.gz": "",
        "maps/ktrans.json": "",
    }
    write_files(output_directory, previous | {"maps/my_roi.nii.gz": "", "maps/my_roi.json": ""})
    with pytest.raises(InputError, match=r"maps/my_roi\.json, maps/my_roi\.nii\.gz\."):
        write_result(output_directory, "new", overwrite=True)
    for path in output_directory.glob("maps/my_roi.*"):
        path.unlink()
    write_files(output_directory.parent, {"result.backup/older.txt": "older"})
    write_result(output_directory, "new", overwrite=True)
    assert (output_directory / "summary.json").read_text() == "new"
    assert read_files(output_directory.with_name("result.backup-2")) == previous
    assert read_files(output_directory.with_name("result.backup")) == {"older.txt": "older"}


def test_result_of_release_0_1_can_be_overwritten(output_directory):
    shutil.copytree(Path(__file__).parent / "released/format1/A_1", output_directory)
    write_result(output_directory, "new", overwrite=True)
    assert (output_directory.with_name("result.backup") / "maps/compartments.nii.gz").is_file()


def test_overwrite_refuses_other_directories_and_inputs(tmp_path, output_directory, monkeypatch):
    write_files(tmp_path, {"scan.nii": "scan"})
    with pytest.raises(InputError, match="not a dcelib result"):
        write_result(tmp_path, "new", overwrite=True)
    with pytest.raises(InputError, match="is a file"):
        write_result(tmp_path / "scan.nii", "new", overwrite=True)
    with pytest.raises(InputError, match="Cannot write"):
        write_result(tmp_path / "scan.nii" / "result", "new")
    write_result(output_directory, "first")
    with pytest.raises(InputError, match=r"input aif\.csv"):
        write_result(output_directory, "new", overwrite=True, inputs=[output_directory / "aif.csv"])
    monkeypatch.chdir(output_directory)
    with pytest.raises(InputError, match="directory of its own"):
        write_result(output_directory, "new", overwrite=True)


@pytest.mark.parametrize(
    ("error", "expected_type", "message"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt, None),
        (OSError(errno.ENOSPC, "No space left on device"), InputError, "full: free some space"),
        (PermissionError(errno.EACCES, "Permission denied", "scan.nii"), PermissionError, "scan"),
    ],
)
def test_failed_run_leaves_only_previous_result(output_directory, error, expected_type, message):
    write_result(output_directory, "first")
    expected = read_files(output_directory.parent)
    with (
        pytest.raises(expected_type, match=message),
        folders.create_directory_atomically(output_directory, True) as staging,
    ):
        write_files(staging, {"summary.json": "partial"})
        raise error
    assert read_files(output_directory.parent) == expected


@posix_only
@pytest.mark.parametrize("kill_between_renames", [False, True])
def test_next_run_cleans_up_after_killed_run(output_directory, kill_between_renames):
    write_result(output_directory, "first")
    expected = read_files(output_directory)
    script = f"""
import os, pathlib, signal
from dcelib import folders
rename = pathlib.Path.rename
def rename_and_kill(source, destination):
    if {kill_between_renames}:
        rename(source, destination)
    os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.rename = rename_and_kill
with folders.create_directory_atomically(pathlib.Path({str(output_directory)!r}), True) as staging:
    (staging / "summary.json").write_text("partial")
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    assert output_directory.exists() != kill_between_renames
    write_result(output_directory.with_name("other"), "other")
    assert sorted(path.name for path in output_directory.parent.iterdir()) == ["other", "result"]
    assert read_files(output_directory) == expected


def test_cleanup_keeps_live_runs_and_user_directories(output_directory):
    write_files(output_directory.parent, {".result.partial-notes/notes.txt": "notes"})
    with folders.create_directory_atomically(output_directory) as staging:
        write_files(staging, {"summary.json": "live"})
        folders.remove_stale_directories(output_directory.parent)
    assert (output_directory / "summary.json").read_text() == "live"
    assert (output_directory.parent / ".result.partial-notes/notes.txt").exists()


def test_nested_staging_records_files_of_both_levels(output_directory):
    with folders.create_directory_atomically(output_directory) as staging:
        write_result(staging, "inner")
        write_files(staging, {"analysis.ipynb": "outer"})
    assert set(folders.read_manifest(output_directory)) == {
        "summary.json",
        "maps/ktrans.json",
        "analysis.ipynb",
    }


@posix_only
def test_modes_are_preserved(output_directory):
    output_directory.mkdir(parents=True)
    output_directory.chmod(0o700)
    write_result(output_directory, "first")
    (output_directory / "maps").chmod(0o750)
    (output_directory / "summary.json").chmod(0o600)
    write_result(output_directory, "second", overwrite=True)
    modes = [stat.S_IMODE((output_directory / name).stat().st_mode) for name in ("", "maps", "summary.json")]
    assert modes == [0o700, 0o750, 0o600]


@posix_only
def test_symbolic_links_are_not_replaced(output_directory, tmp_path):
    write_result(output_directory, "first")
    (tmp_path / "link").symlink_to(output_directory)
    write_result(tmp_path / "link", "second", overwrite=True)
    assert (tmp_path / "link").is_symlink() and (output_directory / "summary.json").read_text() == "second"
    (output_directory / "scans").symlink_to(tmp_path)
    with pytest.raises(InputError, match="scans"):
        write_result(output_directory, "third", overwrite=True)


def test_checksum_depends_only_on_content_and_order(tmp_path):
    write_files(tmp_path, {"a": "one", "b": "two", "c": "one"})
    a, b, c = (Path(tmp_path, name) for name in "abc")
    assert folders.compute_checksum(a) == hashlib.sha256(b"one").hexdigest()
    assert folders.compute_checksum(a, b) == folders.compute_checksum(c, b) != folders.compute_checksum(b, a)
