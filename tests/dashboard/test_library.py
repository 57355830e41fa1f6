import shutil
import zipfile

import nibabel as nib
import numpy as np
import pytest

from dashboards.panels import workspace as workspace_module
from dashboards.panels.library import Library
from dashboards.panels.uploads import classify_upload
from dashboards.panels.workspace import Workspace
from dcelib import InputError, Settings

OUTSIDE = "outside the dashboard's directory"


@pytest.fixture
def library(tmp_path):
    for name in ["inside/a/scan.nii", "inside/frames/1.nii", "inside/frames/2.nii", "outside/private.nii"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return Library(tmp_path / "inside", Workspace("key"))


def list_labels(library):
    return [entry.label for entry in library.list_entries() if entry.kind != "demo"]


def upload_file(workspace, name, content):
    batch = workspace.create_batch(len(content))
    workspace.append_chunk(batch, name, content)
    workspace.extract_archives(batch)
    return workspace.get_batch_directory(batch) / name


def test_listing_omits_links_that_lead_outside_and_undecodable_names(library, tmp_path):
    (library.directory / "\udcff.nii").touch()
    (library.directory / "link.nii").symlink_to(tmp_path / "outside/private.nii")
    (library.directory / "linked").symlink_to(tmp_path / "outside")
    (library.directory / "loop").symlink_to(library.directory)
    assert list_labels(library) == ["a/scan.nii", "frames/", "frames/1.nii", "frames/2.nii"]
    library.validate_path(library.directory / "a/scan.nii")
    library.validate_path(library.directory / "frames")


def test_dicom_series_in_sibling_directories_are_listed_together(library):
    for name in ["vfa/2/IM1", "vfa/2/IM2", "vfa/10/IM1", "vfa/10/IM2"]:
        (library.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (library.directory / name).touch()
    assert [label for label in list_labels(library) if "vfa" in label] == ["vfa/", "vfa/2/", "vfa/10/"]


@pytest.mark.parametrize(
    ("link", "opened"),
    [
        (None, "../outside/private.nii"),
        ("link.nii", "link.nii"),
        ("a/scan.json", "a/scan.nii"),
        ("frames/3.nii", "frames"),
        ("a/summary.json", "a"),
    ],
)
def test_path_that_leads_outside_is_refused(library, tmp_path, link, opened):
    if link:
        (library.directory / link).symlink_to(tmp_path / "outside/private.nii")
    with pytest.raises(InputError, match=OUTSIDE):
        library.validate_path(library.directory / opened)


def test_header_that_names_data_outside_is_refused(library, tmp_path):
    fields = "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 1 1 1\nencoding: raw"
    header = f"{fields}\ndata file: {tmp_path}/outside/private.nii\n"
    path = upload_file(library.workspace, "scan.nhdr", header.encode())
    with pytest.raises(InputError, match=OUTSIDE):
        classify_upload(path.parent, library, has_scan=False)


@pytest.mark.parametrize("name", ["series", "mask", "reference_mask", "aif", "t1", "vfa", "b1", "times"])
def test_settings_that_lead_outside_are_refused(library, name):
    settings = Settings(**{name: "../outside/private.nii"}).resolve_paths(library.directory)
    with pytest.raises(InputError, match=OUTSIDE):
        library.validate_settings(settings)


def test_uploads_are_private_even_inside_the_data_directory(library):
    path = upload_file(library.workspace, "scan.nii", b"data")
    library.validate_path(path)
    with pytest.raises(InputError, match=OUTSIDE):
        Library(library.workspace.root.parent, Workspace("other key")).validate_path(path)


@pytest.mark.parametrize("name", ["../scan.nii", "/scan.nii", "..", ""])
def test_upload_name_must_be_a_file_name(library, name):
    with pytest.raises(InputError, match="not a valid file name"):
        upload_file(library.workspace, name, b"data")


def test_upload_limit_counts_chunks_and_unpacked_archives(library, monkeypatch, tmp_path):
    monkeypatch.setattr(workspace_module, "UPLOAD_LIMIT_MB", 1)
    upload_file(library.workspace, "scan.nii", bytes(600_000))
    with pytest.raises(InputError, match="limit of 1 MB"):
        library.workspace.append_chunk(library.workspace.create_batch(1), "more.nii", bytes(600_000))
    with zipfile.ZipFile(tmp_path / "scan.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("scan.nii", bytes(600_000))
    with pytest.raises(InputError, match="limit of 1 MB"):
        upload_file(library.workspace, "scan.zip", (tmp_path / "scan.zip").read_bytes())
    library.workspace.delete_uploads()
    upload_file(library.workspace, "scan.zip", (tmp_path / "scan.zip").read_bytes())
    assert list_labels(library)[0] == "scan/scan.nii (uploaded)"


def write_volumes(directory, volumes):
    for name, values in volumes.items():
        nib.save(nib.Nifti1Image(np.float32(values), np.eye(4)), directory / name)


def list_roles(upload):
    return {
        name: [sorted(file.name for file in path.iterdir()) if path.is_dir() else path.name for path in paths]
        for name, paths in upload.paths.items()
    }


def test_roles_come_from_content_under_meaningless_names(tmp_path):
    noise = np.random.default_rng(0).random((8, 8, 4, 20))
    volume = noise[..., 0]
    volumes = {"a.nii": volume > 0.5, "b.nii": 500 * noise, "c.nii": 500 * noise[..., :3]}
    write_volumes(tmp_path, volumes | {"d.nii": 0.3 + 2 * volume, "e.nii": 90 + 20 * volume})
    (tmp_path / "f.csv").write_text("time_s\n0\n5\n")
    (tmp_path / "g.csv").write_text("time_s,plasma_mM\n0,0\n5,1\n")
    expected = zip(["mask", "series", "vfa", "t1", "b1"], "abcde")
    assert list_roles(classify_upload(tmp_path, Library(tmp_path, Workspace("key")), has_scan=False)) == {
        **{name: [f"{stem}.nii"] for name, stem in expected},
        "times": ["f.csv"],
        "aif": ["g.csv"],
    }


def test_single_volumes_are_grouped_into_a_series_and_a_flip_set(tmp_path):
    volume = 500 * np.random.default_rng(0).random((8, 8, 4))
    frames = sorted(f"dyn_{index}.nii" for index in range(12))
    write_volumes(tmp_path, dict.fromkeys([*frames, "low.nii", "high.nii"], volume))
    write_volumes(tmp_path, {"roi1.nii": volume > 100, "roi2.nii": volume > 200})
    (tmp_path / "low.json").write_text("{}")
    assert list_roles(classify_upload(tmp_path, Library(tmp_path, Workspace("key")), has_scan=False)) == {
        "series": [frames],
        "vfa": [["high.nii", "low.json", "low.nii"]],
        "mask": ["roi1.nii", "roi2.nii"],
    }


def test_later_flip_images_do_not_replace_the_scan_and_unknown_files_are_not_used(tmp_path):
    noise = 500 * np.random.default_rng(0).random((8, 8, 4, 3))
    write_volumes(tmp_path, {"x.nii": noise, "y.nii": noise[..., 0]})
    shutil.copy(__file__, tmp_path / "broken.nii")
    upload = classify_upload(tmp_path, Library(tmp_path, Workspace("key")), has_scan=True)
    assert upload.changes == {"vfa": str(tmp_path / "x.nii")}
    assert len(upload.problems) == 1 and "broken.nii" in upload.problems[0]
