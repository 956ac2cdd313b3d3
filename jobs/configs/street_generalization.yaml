# The detector of street_frcnn.yaml, trained in several ways and tested on real fog. It finds `bdd100k`,
# `kitti`, `coco` and `dawn` under CTAOD_DATA. With half its steps and one more frozen stage,
# a model takes 18 minutes on one CPU core.
#   python jobs/benchmark_generalization.py --config jobs/configs/street_generalization.yaml
splits:
  - name: streets-to-fog
    classes: [car, person]
    sources:
      - {path: bdd100k, limit: 200, repeat: 3, class_map: {rider: ignore}}
      - {path: kitti, limit: 50, repeat: 2, class_map: {Van: ignore, Cyclist: ignore, Person_sitting: person}}
      - {path: coco, limit: 335}
    targets: {name: dawn-fog, path: dawn/Fog}
    held_out: {name: bdd100k-val, path: bdd100k, limit: 100}
held_out_corruptions: [fog]
model:
  backbone: resnet18
  short_side: 576
  pyramid_channels: 64
  anchor_sizes: [16, 32, 64, 128, 256]
  proposals: 300
  training_proposals: 300
  training_regions: 128
  canonical_size: 128
  head_widths: [512, 512]
training:
  steps: 1200
  batch_size: 8
  optimizer: adamw
  lr: 8e-4
  backbone_lr_factor: 0.3
  weight_decay: 0.05
  warmup_steps: 100
  frozen_stages: 2
  short_sides: [416, 704]
  crop: [288, 448]
  sampling: proportional
rows: [plain, rapt, haze]
seeds: [0, 1, 2]
