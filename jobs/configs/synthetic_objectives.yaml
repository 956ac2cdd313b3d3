# Objectives compared on synthetic scenes whose link between background and class is broken at test time.
#   python jobs/benchmark_generalization.py --config jobs/configs/synthetic_objectives.yaml
splits: synthetic-link
model:
  backbone: resnet-mini
  short_side: 128
  pyramid_channels: 32
  anchor_sizes: [16, 32, 64, 128, 256]
  proposals: 48
  training_proposals: 64
  training_regions: 32
  canonical_size: 96
  head_widths: [128, 128]
training:
  steps: 800
  batch_size: 8
  optimizer: adamw
  lr: 2e-3
  weight_decay: 0.05
  warmup_steps: 50
  clip_norm: 2
  pretrained: false
rows:
  - plain
  - {name: rapt, search: {covariance: [weighted, printed]}}
  - stablenet
  - rsc
  - {name: jigen, settings: {tile: 32}}
  - norm-perturbation
  - corruption
  - weight-averaging
  - {name: retinanet, settings: {tower_convs: 2}}
seeds: [0, 1, 2]
