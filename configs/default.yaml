# The shipped model.
#   RANCA_DATA=... python -m train.cascade --config default.yaml --out runs/default
# docs/training.md says how to get the data; docs/model-card.md has the cost and the scores.
# ranca_jax/training/config.py documents every key, and ranca_jax/config.py those under `model`.
model:
  backbone: {kind: unet, widths: [32, 64, 96, 128], depths: [0, 1, 2, 2], planes: 2}
  specialist: {widths: [48, 96, 128, 160], depths: [1, 1, 2, 2], planes: 2}
  contrast_share: 0.05
  removes_stripes: true
  sizing:
    working_px: [13, 22]
    most_in_runs_px: 18
    least_in_volumes_px: 7
    most_in_volumes_px: 16
    least_planes: 2.5
    network: {widths: [24, 48, 64], depths: [0, 1, 2], neighbours: 0}
  clumps: {step_px: 2}
  refinement:
    tile_px: 96
    margin_px: 16
    routing: {cascade_doubt: 0.5, isolated_doubt: 0.6, clump_doubt: 0.6, volume_factor: 0.8,
              pooled_share: 0.8, finer_below_px: [17, 0]}
  decoding: {foreground: 0.47, merge_px: 3, merge_ratio: 0.5, merge_doubt: 4, fragment_px: 45,
             min_area_px: 10, speck_share: 0.24, max_doubt: 0.35, min_presence: 0.6, min_peak: 0.9,
             faint_share: 0.25}
  volume_decoding: {foreground: 0.43, merge_px: 3.1, merge_ratio: 0.7, merge_doubt: 0.7,
                    fragment_px: 45, min_area_px: 10, speck_share: 0.4, max_doubt: 0.55,
                    min_presence: 0.6, min_peak: 0.8}
data:
  - {folder: $RANCA_DATA/bbbc038/train, share: 0.14}
  - {folder: $RANCA_DATA/bbbc039/train, share: 0.05}
  - {folder: $RANCA_DATA/s_bsst265/train, share: 0.06}
  - {folder: $RANCA_DATA/bitdepth/train, share: 0.12}
  - {folder: $RANCA_DATA/bbbc050/train, share: 0.05}
  - {simulated: planes, share: 0.33}
  - {simulated: volumes, share: 0.25}
validation:
  - {folder: $RANCA_DATA/bbbc038/val}
schedules:
  sizer: {steps: 18000, batch: 16, patch_px: 64, learning_rate: 0.004}
  first_stage: {steps: 60000, batch: 8, patch_px: 96, learning_rate: 0.003}
  later_stages: {steps: 6000, batch: 16, patch_px: 64, learning_rate: 0.001}
  isolated: {steps: 1500, batch: 8, patch_px: 96, learning_rate: 0.0003}
  clumps: {steps: 20000, batch: 8, patch_px: 96, learning_rate: 0.0008}
pool_mpx: 3
round_steps: 100
checkpoint_steps: 2000
stored_as: float16
