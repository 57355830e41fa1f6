import numpy as np
import pytest

from dcelib import readers
from tests.readers.scans import AFFINE, SIGNAL, get_codes

SLOPES = 1 + np.arange(18).reshape(3, 6, order="F") / 4  # by slice and repetition


def write_scan(directory, signal=SIGNAL, is_3d=False, flip=15, clock="12:00:00", echo_count=1, gain=101):
    """Write a FLASH scan of 5 s a repetition on AFFINE, with a slope for each stored frame."""
    lps = np.diag([-1, -1, 1, 1]) @ AFFINE
    count, spacing = signal.shape[3], np.linalg.norm(lps[:3, :3], axis=0)
    dimension, position_count = (3, 1) if is_3d else (2, 3)
    slopes = np.repeat(SLOPES[:position_count, :count].ravel("F"), echo_count)
    groups = [(echo_count, "FG_ECHO", 0), (position_count, "FG_SLICE", 2), (count, "FG_CYCLE", 0)]
    groups = [f"({size}, <{name}>, <>, 0, {dependents})" for size, name, dependents in groups if size > 1]

    def format_array(values):
        return f"( {', '.join(map(str, np.shape(values)))} )\n{' '.join(map(str, np.ravel(values)))}"

    parameters = {
        "VisuCreatorVersion": "( 65 )\n<6.0.1>",
        "VisuCoreFrameCount": len(slopes),
        "VisuCoreDim": dimension,
        "VisuCoreSize": format_array(signal.shape[:dimension]),
        "VisuCoreDimDesc": format_array(["spatial"] * dimension),
        "VisuCoreExtent": format_array((spacing * signal.shape[:3])[:dimension]),
        "VisuCoreFrameThickness": format_array([4]),
        "VisuCoreOrientation": format_array([(lps[:3, :3] / spacing).T.ravel()] * position_count),
        "VisuCorePosition": format_array([(lps @ [0, 0, z, 1])[:3] for z in range(position_count)]),
        "VisuCoreDataOffs": format_array(0 * slopes),
        "VisuCoreDataSlope": format_array(slopes),
        "VisuCoreWordType": "_16BIT_SGN_INT",
        "VisuCoreByteOrder": "littleEndian",
        "VisuAcqDate": f"<2031-06-27T{clock},250+0100>",
        "VisuAcqImagingFrequency": 298.04,
        "VisuAcqRepetitionTime": format_array([12]),
        "VisuAcqFlipAngle": flip,
        "VisuAcqScanTime": 5000 * count,
    }
    if groups:
        parameters |= {
            "VisuFGOrderDescDim": len(groups),
            "VisuFGOrderDesc": f"( {len(groups)} )\n{' '.join(groups)}",
        }
    (directory / "pdata/1").mkdir(parents=True)
    for name, values in {"pdata/1/visu_pars": parameters, "acqp": {"RG": gain}}.items():
        lines = [f"##${key}={value}" for key, value in values.items()]
        (directory / name).write_text(
            "\n".join(["##TITLE=Parameter List", "##JCAMPDX=4.24", *lines, "##END=\n"])
        )
    stored = np.stack([signal // (echo + 1) for echo in range(echo_count)], axis=dimension)
    (directory / "pdata/1/2dseq").write_bytes(stored.astype("<i2").tobytes("F"))


@pytest.mark.parametrize("is_3d", [False, True])
@pytest.mark.parametrize("echo_count", [1, 2])
def test_dynamic_scan_with_slopes_and_timing(tmp_path, is_3d, echo_count):
    write_scan(tmp_path / "7", is_3d=is_3d, echo_count=echo_count)
    for path in (tmp_path, tmp_path / "7", tmp_path / "7/pdata/1/2dseq"):
        study = readers.read_study(path)
        np.testing.assert_allclose(study.signal, SIGNAL * SLOPES[: 1 if is_3d else 3])
        np.testing.assert_allclose(study.affine, AFFINE)
        assert study.times_s.tolist() == [0, 5, 10, 15, 20, 25]
        assert {"tr_ms": 12, "flip": 15, "field_strength": 7}.items() <= study.stated.items()
        assert len(readers.list_input_files(path)) == 3


@pytest.mark.parametrize("gain", [101, 50])
def test_flip_angle_scans_are_used_only_at_one_gain(tmp_path, gain):
    write_scan(tmp_path / "3", SIGNAL[..., :1], flip=3, clock="11:50:00")
    write_scan(tmp_path / "4", SIGNAL[..., 1:2], flip=30, clock="11:52:00", gain=gain)
    write_scan(tmp_path / "10")
    study = readers.read_study(tmp_path)
    if gain == 101:
        np.testing.assert_allclose(study.vfa.signal, SIGNAL[..., :2] * SLOPES[:, :1])
        assert study.vfa.flips.tolist() == [3, 30]
    else:
        assert study.vfa is None and get_codes(study) == ["flip_series_excluded"]


def test_scan_for_each_frame_is_timed_by_its_date(tmp_path):
    for frame, number in enumerate([8, 9, 10, 11]):
        write_scan(tmp_path / str(number), SIGNAL[..., [frame]], clock=f"12:0{frame}:00")
    assert readers.read_study(tmp_path).times_s.tolist() == [0, 60, 120, 180]


def test_aborted_scan(tmp_path):
    write_scan(tmp_path / "7")
    file = tmp_path / "7/pdata/1/2dseq"
    file.write_bytes(file.read_bytes()[:-400])
    study = readers.read_study(tmp_path)
    np.testing.assert_allclose(study.signal, (SIGNAL * SLOPES)[..., :4])
    assert study.times_s.tolist() == [0, 5, 10, 15] and get_codes(study) == ["incomplete_last_frame"]


def test_real_scan(real_data):
    stored = np.fromfile(real_data / "bruker/1/pdata/1/2dseq", "<i2").reshape(80, 64, 5, 1, order="F")
    np.testing.assert_allclose(readers.read_array(real_data / "bruker"), 11.0270188718677 * stored, rtol=1e-6)
    assert "80 x 64 x 5 voxels of 0.55 x 0.688 x 2 mm\nOrientation  LPS" in readers.describe(
        real_data / "bruker"
    )
