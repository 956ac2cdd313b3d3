# The generalization paper's Table 5 on synthetic scenes: trained on sparse streets, tested on crowded ones.
#   python jobs/benchmark_generalization.py --config jobs/configs/synthetic_detectors.yaml
splits: synthetic-density
model:
  backbone: resnet-mini
  short_side: 128
  pyramid_channels: 32
  anchor_sizes: [16, 32, 64, 128, 256]
  proposals: 100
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
  - iterdet
  - {name: alfnet, settings: {anchor_widths: [6, 9, 13, 18, 26, 36, 52, 72]}}
  - acsp
  - det-advprop
  - {name: lla, settings: {tower_convs: 2}}
  - {name: retinanet, settings: {tower_convs: 2}}
  - cascade-rcnn
  - rapt
  - crowddet
  - crowddet+rapt
seeds: [0, 1, 2]
