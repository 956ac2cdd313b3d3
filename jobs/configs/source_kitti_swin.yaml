# The adaptation paper's Swin-T source model for KITTI, from `kitti` under CTAOD_DATA.
#   python jobs/train_source.py --config jobs/configs/source_kitti_swin.yaml
detector:
  classes: [car, van, truck, person, person_sitting, cyclist, tram, misc]
  datasets:
    - {path: kitti, class_map: kitti-adaptation}
  model: {backbone: swin-t, short_side: 370}
  training:
    steps: 18000
    batch_size: 16
    optimizer: adamw
    lr: 1e-4
    weight_decay: 0.05
    warmup_steps: 100
    short_sides: [480, 800]
    long_side: 1333
streams:
  - name: clear
    dataset: {path: kitti, class_map: kitti-adaptation}
    domains: clean
    metric: voc
    run: {long_side: 1333}
