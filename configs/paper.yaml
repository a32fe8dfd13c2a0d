# The paper's settings: ten DeepCell networks, for a GPU or TPU.
#   RANCA_DATA=... python -m train.cascade --config paper.yaml --out runs/paper
# The paper gives no batch size or run length: these give 10 epochs over its 156,000 patches.
# ranca_jax/training/config.py documents every key, and ranca_jax/config.py those under `model`.
model:
  backbone: {kind: deepcell, receptive_field: 71, filters: 64, hidden: 200}
  stages: 3
  clump_stages: 3
  normalisation: mean
  sizing: null
  clumps: {of: nucleus, ovality: 3, concavity_px: 30, area_px: 500}
  refinement: {tile_px: 256, margin_px: 40, min_doubt: 0}
  decoding: {seeds: trim, min_area_px: 10, fragment_px: 0, min_presence: 0}
data:
  - {folder: $RANCA_DATA/bbbc038/train, count: 16}
validation:
  - {folder: $RANCA_DATA/bbbc038/val}
schedules:
  first_stage: &paper {steps: 6100, batch: 256, learning_rate: 0.01}
  later_stages: *paper
  isolated: *paper
  clumps: *paper
optimiser: sgd
momentum: 0.9
decay: 0.00005
augment: none
edge_px: 2
patches: 156000
round_steps: 6100
checkpoint_steps: 500
