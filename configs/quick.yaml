# A small but complete model from simulated images only, in under 3 minutes on 2 cores.
#   python -m train.cascade --config quick.yaml --out runs/quick
# ranca_jax/training/config.py documents every key, and ranca_jax/config.py those under `model`.
model:
  backbone: {kind: unet, depths: [0, 1, 2]}
data:
  - {simulated: planes, count: 150, share: 0.85}
  - {simulated: volumes, count: 8, share: 0.15}
validation:
  - {simulated: planes, count: 6}
schedules:
  sizer: {steps: 600, batch: 16, patch_px: 64, learning_rate: 0.006}
  first_stage: {steps: 900, batch: 12, patch_px: 64, learning_rate: 0.006}
  later_stages: {steps: 100, batch: 8, patch_px: 64, learning_rate: 0.001}
  isolated: {steps: 100, batch: 8, patch_px: 64, learning_rate: 0.001}
  clumps: {steps: 100, batch: 8, patch_px: 64, learning_rate: 0.001}
pool_mpx: 3
round_steps: 450
checkpoint_steps: 300
