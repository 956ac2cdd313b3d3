# The adaptation paper's ResNet-50 source model for COCO, from `coco` under CTAOD_DATA.
#   python jobs/train_source.py --config jobs/configs/source_coco_resnet50.yaml
detector:
  classes: coco
  datasets:
    - coco
  model: {backbone: resnet50, short_side: 800}
  training:
    steps: 90000
    batch_size: 16
    optimizer: sgd
    lr: 0.02
    weight_decay: 1e-4
    warmup_steps: 1000
    short_sides: [640, 800]
    long_side: 1333
streams:
  - {name: clean, dataset: coco, domains: clean}
