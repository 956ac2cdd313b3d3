# A Faster R-CNN for cars and people that trains in under an hour on one CPU core, from a few hundred
# images of each of BDD100K, KITTI and COCO under CTAOD_DATA.
#   python jobs/train_source.py --config jobs/configs/street_frcnn.yaml
detector:
  classes: [car, person]
  datasets:
    - {path: bdd100k, limit: 200, repeat: 3, class_map: {rider: ignore}}
    - {path: kitti, limit: 50, repeat: 2, class_map: {Van: ignore, Cyclist: ignore, Person_sitting: person}}
    - {path: coco, limit: 335}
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
    steps: 2400
    batch_size: 8
    optimizer: adamw
    lr: 8e-4
    backbone_lr_factor: 0.3
    weight_decay: 0.05
    warmup_steps: 100
    frozen_stages: 1
    short_sides: [416, 704]
    crop: [288, 448]
streams:
  - name: test
    domains:
      - {name: bdd100k-val, dataset: {path: bdd100k, limit: 100}}
      - {name: dawn-fog, dataset: dawn/Fog}
