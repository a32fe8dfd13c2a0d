# paper.yaml with its smallest receptive field, fewer filters and fewer steps, for 2 cores.
#   python -m eval.paper DATA/bbbc038
# It uses Muon, whose learning rate decays to 0. With the paper's SGD, the result of so short a run
# would depend mostly on its last batches.
# ranca_jax/training/config.py documents every key, and ranca_jax/config.py those under `model`.
model:
  backbone: {kind: deepcell, receptive_field: 31, filters: 16, hidden: 64}
  stages: 3
  clump_stages: 3
  normalisation: mean
  sizing: null
  clumps: {of: nucleus, ovality: 3, concavity_px: 30, area_px: 500}
  refinement: {tile_px: 256, margin_px: 0, min_doubt: 0}
  decoding: {seeds: trim, min_area_px: 10, fragment_px: 0, min_presence: 0}
data:
  - {folder: $RANCA_DATA/bbbc038/train, count: 16}
validation:
  - {folder: $RANCA_DATA/bbbc038/val}
schedules:
  first_stage: {steps: 1500, batch: 48, learning_rate: 0.004}
  later_stages: {steps: 1500, batch: 48, learning_rate: 0.002}  # 500 steps give no gain
  isolated: &specialist {steps: 500, batch: 48, learning_rate: 0.001}
  clumps: *specialist
augment: none
edge_px: 2
patches: 156000
round_steps: 6100
checkpoint_steps: 500
