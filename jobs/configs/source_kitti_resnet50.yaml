# The adaptation paper's ResNet-50 source model for KITTI, from `kitti` under CTAOD_DATA.
#   python jobs/train_source.py --config jobs/configs/source_kitti_resnet50.yaml
detector:
  classes: [car, van, truck, person, person_sitting, cyclist, tram, misc]
  datasets:
    - {path: kitti, class_map: kitti-adaptation}
  model: {backbone: resnet50, short_side: 370}
  training:
    steps: 18000
    batch_size: 16
    optimizer: sgd
    lr: 0.02
    weight_decay: 1e-4
    warmup_steps: 100
    short_sides: [480, 800]
    long_side: 1333
streams:
  - name: clear
    dataset: {path: kitti, class_map: kitti-adaptation}
    domains: clean
    metric: voc
    run: {long_side: 1333}
