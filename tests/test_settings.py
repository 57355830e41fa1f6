import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays

from dcelib.errors import InputError
from dcelib.roi import run_length
from dcelib.settings import Settings
from dcelib.study import Roi


def write_settings(directory, text):
    (directory / "settings.yaml").write_text(text, "utf-8")
    return directory / "settings.yaml"


def test_settings_round_trip(tmp_path):
    settings = Settings(
        series=tmp_path / "007: é.nii", seed_voxel="1,2,3", vfa_flips=[2, 10], t1=1.25, delay=False, flip=1e1
    )
    assert Settings.load(write_settings(tmp_path, settings.to_yaml())) == settings


def test_typed_file_equals_canonical_file(tmp_path):
    typed = (
        "\ufeffSeries: 007\r\nTR-ms: 010\r\nmodel: Extended Tofts\r\naif: Parker\r\ndelay: off\r\nmask:\r\n"
    )
    clean = Settings(series=tmp_path / "007", tr_ms=10, aif="parker", delay=False)
    assert Settings.load(write_settings(tmp_path, typed)) == clean


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("flip: 20\nflip: 15", "flip is given twice"),
        ("hematocrit: 0.4", "Did you mean haematocrit"),
        ("haematocrit: 42", r"haematocrit \(fraction\) must be less than or equal to 0.8"),
        ("tr_ms: 0.004", r"tr_ms \(ms\) must be greater"),
        ("compartments: 7", "must be .*less than or equal to 6"),
        ("seed_voxel: [1, 2]", "three integers"),
        ("flip: {a: 1}", "one value"),
        ("mask: a.nii\nseed_voxel: 1,2,3", "mask or seed_voxel, not both"),
        ("format: 2", "upgrade"),
        ("flip: [20", "not valid YAML"),
        ("", "holds lines"),
    ],
)
def test_invalid_file_raises_with_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"settings\.yaml.*{cause}"):
        Settings.load(write_settings(tmp_path, text))


def test_options_override_file_and_reset_alternatives(tmp_path, monkeypatch):
    file = write_settings(
        tmp_path, "series: a.nii\nmask: m.nii\ntimes: t.csv\nflip: 20\nvfa: v\nvfa_flips: 2,10"
    )
    monkeypatch.chdir(tmp_path.parent)
    settings = Settings.merge_options(
        file, seed_voxel="1,2,3", frame_time="5", flip=None, t1="1.2", aif="aif.csv"
    )
    assert settings == Settings(
        series=tmp_path / "a.nii",
        aif=tmp_path.parent / "aif.csv",
        seed_voxel=(1, 2, 3),
        frame_time=5,
        flip=20,
        t1=1.2,
    )


def test_new_mask_resets_label():
    settings = Settings(mask="a.nii", mask_label="2, Lesion")
    assert settings.mask_label == (2, "Lesion")
    assert settings.replace(flip=20).mask_label == (2, "Lesion")
    assert settings.replace(mask="b.nii").mask_label is None
    assert settings.replace(mask="b.nii", mask_label=3).mask_label == 3


def test_several_masks_round_trip_in_block_style(tmp_path):
    settings = Settings(mask=[tmp_path / "a, b.nii", tmp_path / "c.nii"], motion="none", compartments="None")
    assert Settings.load(write_settings(tmp_path, settings.to_yaml())) == settings
    assert (settings.motion, settings.compartments) == ("none", "none")
    assert "\nmask:\n- " in settings.to_yaml() and "\nflip: null\n" in Settings().to_yaml()


@given(arrays(bool, (2, 4, 5, 3)))
def test_outlines_round_trip(masks):
    text = run_length.encode_outlines(Roi(label, f'"{label}"', mask) for label, mask in zip((7, 2), masks))
    rois = run_length.decode_outlines(text, masks.shape[1:])
    assert [(roi.label, roi.name) for roi in rois] == [(7, '"7"'), (2, '"2"')]
    assert np.array_equal([roi.mask for roi in rois], masks)
    with pytest.raises(InputError, match="drawn on a grid"):
        run_length.decode_outlines(text, (5, 4, 3))


def test_format_1_outline_decodes():
    (roi,) = run_length.decode_outlines("1+2 7+1", (2, 2, 2))
    assert np.flatnonzero(roi.mask).tolist() == [1, 2, 7]


def test_boolean_accepts_float_text():
    assert [Settings(concentration=cell).concentration for cell in ("1.0", "0.0", "TRUE")] == [
        True,
        False,
        True,
    ]
