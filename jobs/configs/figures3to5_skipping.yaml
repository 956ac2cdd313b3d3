# The data of the adaptation paper's Figures 3, 4 and 5, from `coco` under CTAOD_DATA.
# Source models are trained first, unless the store has them.
#   python jobs/sweep_skip.py --config jobs/configs/figures3to5_skipping.yaml
streams:
  - {name: coco-c-resnet50, detector: source_coco_resnet50.yaml, dataset: coco, domains: coco-c}
  - {name: coco-c-swin, detector: source_coco_swin.yaml, dataset: coco, domains: coco-c}
search:
  tau1: [1, 1.1, 3, 10, 30, inf]
  tau2: [1.05, 1.5, inf]
evenly_skip: [2, 5, 10, 20]
resources: {device: cuda}
