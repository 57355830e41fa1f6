{format: 1, series: /data/scan.nii.gz, series_number: null, mask: /data/mask.nii.gz,
  mask_label: null, seed_voxel: null, outline: null, frame_time: 4.0, times: null,
  tr_ms: 4.0, flip: 25.0, relaxivity: null, haematocrit: null, dose: null, vfa: null,
  vfa_flips: null, t1: null, blood_t1: null, b1: null, concentration: false, baseline_frames: null,
  aif: auto, artery_voxel: null, aif_voxels: null, compartments: auto, method: robust,
  intensity_threshold: 0.05, variation_threshold: 0.05, dropped_frames: null, clusters: null,
  model: extended_tofts, delay: auto, seed: 0}
