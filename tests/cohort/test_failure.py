import errno
from zipfile import ZipFile

import pytest

from dcelib import Settings
from dcelib.cohort.failure import describe_failure
from dcelib.errors import InputError


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{series} is damaged.", "<series> is damaged."),
        ("{series}/visit one/IM_Roe.dcm is damaged.", "<series> is damaged."),
        ("{series}/absent.dcm was not found.", "<series> was not found."),
        ("DOE JANE_1961 holds IM_Roe.dcm and 3 more files.", "<series> holds <series> and 3 more files."),
        ("The mask smith.nii in {mask} is empty.", "The mask <mask> in <mask> is empty."),
        ("Cannot read /var/other/Roe.nii at 0.5 /min.", "Cannot read <path> at 0.5 /min."),
        ("It would delete notes\udcff.txt.", "It would delete notes?.txt."),
        ("Replacing {output}/a_1 would delete maps/roi.nii.", "Replacing a_1 would delete maps/roi.nii."),
    ],
)
def test_shared_reason_holds_no_path_or_name(tmp_path, template, expected):
    series, output = tmp_path / "DOE JANE_1961", tmp_path / "output"
    (series / "visit one").mkdir(parents=True)
    for name in ("IM_Roe.dcm", "3"):
        (series / "visit one" / name).touch()
    settings = Settings(series=series, mask=tmp_path / "smith.nii")
    message = template.format(series=series, mask=settings.mask, output=output)
    failure = describe_failure(InputError(message), settings, output)
    assert (failure.reason, failure.details) == (expected, message)


def test_archive_members_are_redacted(tmp_path):
    with ZipFile(tmp_path / "scan.zip", "w") as archive:
        archive.writestr("DOE JANE/IM1.dcm", "")
    error = InputError("DOE JANE/IM1.dcm is damaged.")
    failure = describe_failure(error, Settings(series=tmp_path / "scan.zip"), tmp_path / "output")
    assert failure.reason == "<series> is damaged."


@pytest.mark.parametrize("error", [KeyError("DOE_JANE"), OSError(errno.EIO, "I/O error", "DOE_JANE")])
def test_text_of_other_exceptions_is_only_printed(tmp_path, error):
    failure = describe_failure(error, Settings(), tmp_path)
    assert "DOE" not in failure.reason and "DOE" in failure.details
