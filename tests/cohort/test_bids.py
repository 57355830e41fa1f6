import json

import nibabel as nib
import numpy as np
import pytest

from dcelib.cohort import find_bids_studies, read_cohort
from dcelib.errors import InputError


def write_images(root, *names, frame_count=1):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        nib.save(nib.Nifti1Image(np.zeros((2, 2, 2, frame_count), np.int16), np.eye(4)), root / name)


def test_sessions_become_visits_with_their_inputs(tmp_path):
    write_images(
        tmp_path,
        "sub-01/ses-10/dce/sub-01_ses-10_DCE.nii.gz",
        "sub-01/ses-2/anat/sub-01_ses-2_acq-dyn_T1w.nii",
        "sub-01/ses-2/anat/sub-01_ses-2_acq-dyn_part-phase_T1w.nii",
        "sub-01/ses-2/func/sub-01_ses-2_task-rest_bold.nii",
        frame_count=10,
    )
    expected = {
        "series": "sub-01/ses-2/anat/sub-01_ses-2_acq-dyn_T1w.nii",
        "mask": "derivatives/rois/sub-01/ses-2/anat/sub-01_ses-2_label-tumor_mask.nii",
        "aif": "derivatives/rois/sub-01/ses-2/anat/sub-01_ses-2_desc-AIF_mask.nii",
        "vfa": "sub-01/ses-2/anat/sub-01_ses-2_flip-1_VFA.nii",
        "b1": "sub-01/ses-2/fmap/sub-01_ses-2_TB1map.nii",
    }
    write_images(
        tmp_path,
        *list(expected.values())[1:],
        "sub-01/ses-2/anat/sub-01_ses-2_flip-2_VFA.nii",
        "sub-01/ses-2/anat/sub-01_ses-2_T1w.nii",
        "derivatives/other/sub-01/ses-2/anat/sub-01_ses-2_desc-brain_mask.nii",
        "derivatives/other/sub-01/ses-2/anat/sub-01_ses-2_dseg.nii",
        "derivatives/export/sub-01/ses-2/anat/sub-01_ses-2_T1map.nii",
    )
    description = json.dumps({"GeneratedBy": [{"Name": "dcelib"}]})
    (tmp_path / "derivatives/export/dataset_description.json").write_text(description)
    (tmp_path / "participants.tsv").write_text("participant_id\tgroup\thandedness\nsub-01\ttreated\tleft\n")
    first, second = read_cohort(tmp_path)
    assert (first.folder, second.folder, first.notes) == ("01_2", "01_10", (("group", "treated"),))
    assert first.settings.paths() == {name: tmp_path / path for name, path in expected.items()}
    assert list(second.settings.paths()) == ["series"]


def test_runs_are_separate_studies_with_their_own_masks(tmp_path):
    series = [f"sub-a/perf/sub-a_run-{run}_dce.nii" for run in (1, 2)]
    mask, t1_map = "sub-a/perf/sub-a_run-2_roi.nii", "sub-a/anat/sub-a_run-1_T1map.nii"
    write_images(tmp_path, *series, mask, t1_map)
    table = find_bids_studies(tmp_path)
    assert table[["visit", "series", "mask", "t1"]].to_numpy().tolist() == [
        ["run-1", series[0], "", t1_map],
        ["run-2", series[1], mask, t1_map],
    ]


def test_other_directories_and_ambiguous_inputs_are_refused(tmp_path):
    with pytest.raises(InputError, match="not a BIDS dataset"):
        read_cohort(tmp_path)
    write_images(tmp_path, "sub-a/dce/sub-a_dce.nii", *(f"sub-a/anat/sub-a_acq-{x}_T1map.nii" for x in "xy"))
    with pytest.raises(InputError, match=r"acq-x_T1map\.nii, sub-a_acq-y"):
        read_cohort(tmp_path)
