import pytest

from benchmarks import voxel_glioblastoma, voxel_osipi

GEORGIOU = "GeorgiouAIF_ref"


def assert_within_tolerance(real_data, name):
    errors = voxel_osipi.errors(real_data / "osipi", name)
    assert errors
    for quantity, (_, fraction_of_tolerance) in errors.items():
        assert fraction_of_tolerance <= 1, quantity


@pytest.mark.parametrize("name", [name for name in voxel_osipi.CHECKS if name != GEORGIOU])
def test_osipi_vectors(real_data, name):
    assert_within_tolerance(real_data, name)


def test_georgiou_curve_regression(real_data):
    """The curve's constants were fitted to this file, so it detects a change and validates nothing."""
    assert_within_tolerance(real_data, GEORGIOU)


def test_no_osipi_file_is_left_out(real_data):
    assert {path.stem for path in (real_data / "osipi").glob("*.csv")} == set(voxel_osipi.CHECKS)


@pytest.mark.parametrize("visit", [1, 2, 3])
def test_ktrans_agrees_with_the_glioblastoma_authors(real_data, visit):
    found = voxel_glioblastoma.compare(real_data / "glioblastoma", visit)
    assert found["Median ratio"] == pytest.approx(1, abs=0.05)
    # On visit 3 a fifth of the authors' fits have a negative parameter; see docs/voxel-maps.md.
    assert found["Rank correlation without those" if visit == 3 else "Rank correlation"] >= 0.95
