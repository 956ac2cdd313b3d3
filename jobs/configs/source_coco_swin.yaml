# The adaptation paper's Swin-T source model for COCO, from `coco` under CTAOD_DATA.
#   python jobs/train_source.py --config jobs/configs/source_coco_swin.yaml
detector:
  classes: coco
  datasets:
    - coco
  model: {backbone: swin-t, short_side: 800}
  training:
    steps: 90000
    batch_size: 16
    optimizer: adamw
    lr: 1e-4
    weight_decay: 0.05
    warmup_steps: 1000
    short_sides: [640, 800]
    long_side: 1333
streams:
  - {name: clean, dataset: coco, domains: clean}
