# tau1, tau2 and r over the adaptation paper's four streams, from `coco`, `shift` and `kitti` under
# CTAOD_DATA. Source models are trained first, unless the store has them.
#   python jobs/sweep_skip.py --config jobs/configs/all_streams.yaml
streams:
  - {name: coco-c, detector: source_coco_resnet50.yaml, dataset: coco, domains: coco-c}
  - {name: shift-discrete, detector: source_shift_resnet50.yaml, dataset: shift, domains: shift-discrete}
  - {name: shift-continuous, detector: source_shift_resnet50.yaml, dataset: shift, domains: shift-continuous}
  - {name: kitti-weather, detector: source_kitti_resnet50.yaml, dataset: kitti, domains: kitti-weather}
search:
  tau1: [1.1, 10, 100]
  tau2: [1.05, 2]
  r: [8, 32]
evenly_skip: [10]
prune: 0.03
resources: {device: cuda}
