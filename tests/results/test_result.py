import json
import shutil
from dataclasses import fields, is_dataclass, replace
from hashlib import sha256

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from dcelib import Analysis, InputError, load_result
from dcelib.report import render


@pytest.fixture(scope="module")
def saved(small_phantom, tmp_path_factory):
    """An analysis of three labels with a T1 map, and its result directory; the inputs are then deleted."""
    study, inputs = small_phantom, tmp_path_factory.mktemp("inputs")
    labels = (study.tumour * np.array([2, 2, 7, 7]) + 9 * study.truth["vein"]).astype(np.uint8)
    t1 = np.random.default_rng(0).normal(1.4, 0.01, study.shape)
    for name, values in {"series": study.signal, "mask": labels, "t1": t1}.items():
        nib.save(nib.Nifti1Image(values, study.affine), inputs / f"{name}.nii")
    paths = {name: inputs / f"{name}.nii" for name in ("series", "mask", "t1")}
    analysis = Analysis(**paths, frame_time=4, tr_ms=4, flip=25)
    directory = analysis.save(tmp_path_factory.mktemp("output") / "result", report=False)
    assert analysis.result.checksums["series"] == sha256(paths["series"].read_bytes()).hexdigest()
    shutil.rmtree(inputs)
    return analysis, directory, labels, t1


def assert_equal(actual, expected):
    if is_dataclass(expected):
        assert type(actual) is type(expected)
        for field in fields(expected):
            if field.name not in ("stored_maps", "stored_summary"):
                assert_equal(getattr(actual, field.name), getattr(expected, field.name))
    elif isinstance(expected, tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_equal(*pair)
    else:
        np.testing.assert_equal(actual, expected)


def test_result_round_trips_without_scan(saved):
    analysis, directory, _, t1 = saved
    loaded = load_result(directory)
    assert_equal(loaded, analysis.result)
    assert loaded.summary() == analysis.summary()
    assert loaded.maps.keys() == analysis.result.maps.keys()
    for name, image in loaded.maps.items():
        assert_equal(image, analysis.result.maps[name])
    assert loaded.maps["t1"].values[loaded.region] == pytest.approx(t1[loaded.region])
    assert "ROI 7" in render(loaded)


def test_stored_numbers_are_not_recomputed(saved, tmp_path):
    directory = shutil.copytree(saved[1], tmp_path / "copy")
    summary = json.loads((directory / "summary.json").read_bytes())
    summary["voxels"]["maps"]["ktrans"]["median"] = 123.0
    (directory / "summary.json").write_text(json.dumps(summary))
    (directory / "settings.yaml").unlink()
    (directory / "maps" / "my_roi.json").write_text('{"Note": "mine"}')
    result = load_result(directory)
    assert result.summary() == summary
    assert (result.settings.flip, result.settings.paths()) == (25, {})


def test_roi_table_matches_maps(saved, small_phantom):
    _, directory, labels, _ = saved
    table = pd.read_csv(directory / "rois.csv", index_col="label")
    assert table.index.tolist() == [2, 7, 9]
    ktrans = nib.load(directory / "maps" / "ktrans.nii.gz").get_fdata()
    for label, row in table.iterrows():
        values = pd.Series(ktrans[labels == label])
        assert row.voxel_count == len(values)
        assert row.volume_ml == pytest.approx(len(values) * 3.5 * 3.5 * 6 / 1000)
        statistics = row[
            [
                "ktrans_mean_per_min",
                "ktrans_sd_per_min",
                "ktrans_q1_per_min",
                "ktrans_median_per_min",
                "ktrans_q3_per_min",
            ]
        ].tolist()
        assert statistics == pytest.approx([values.mean(), values.std(), *values.quantile([0.25, 0.5, 0.75])])
    true_ktrans = small_phantom.truth["local"][labels == 2][:, :2].sum(axis=1)
    assert table.ktrans_mean_per_min[2] == pytest.approx(true_ktrans.mean(), rel=0.1)
    assert table.ktrans_of_mean_curve_per_min[2] == pytest.approx(true_ktrans.mean(), rel=0.1)
    curves = pd.read_csv(directory / "roi_curves.csv").query("label == 7")
    assert np.abs(curves.mean_mM - curves.fitted_mM).max() < 0.05 * curves.mean_mM.max()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("summary.json", None, "not a result"),
        ("summary.json", b'{"format": 99}', "Upgrade"),
        ("summary.json", b"[]", "damaged"),
        ("result.npz", None, "result.npz is missing"),
        ("result.npz", b"", "damaged"),
        ("maps/ve.nii.gz", b"\x1f\x8b\x08", "damaged"),
    ],
)
def test_broken_result_raises_with_cause(saved, tmp_path, name, content, cause):
    directory = shutil.copytree(saved[1], tmp_path / "copy")
    (directory / name).unlink() if content is None else (directory / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        dict(load_result(directory).maps)


@pytest.mark.parametrize("oriented", [True, False])
def test_maps_claim_orientation_only_if_scan_had_one(small_phantom, tmp_path, oriented):
    analysis = Analysis(series=replace(small_phantom, oriented=oriented), compartments="none")
    header = nib.load(analysis.save(tmp_path / "result", report=False) / "maps" / "ktrans.nii.gz").header
    assert bool(header["sform_code"] or header["qform_code"]) == oriented
    assert header.get_zooms() == pytest.approx(small_phantom.voxel_mm)
