# The adaptation paper's Table 1, from `coco` under CTAOD_DATA.
# Source models are trained first, unless the store has them.
#   python jobs/benchmark_adaptation.py --config jobs/configs/table1_coco.yaml
streams:
  - {name: coco-c-resnet50, detector: source_coco_resnet50.yaml, dataset: coco, domains: coco-c}
  - {name: coco-c-swin, detector: source_coco_swin.yaml, dataset: coco, domains: coco-c}
methods:
  - direct
  - norm
  - dua
  - {method: actmad, search: {lr: [1e-5, 1e-4, 1e-3]}}
  - {method: mean-teacher, search: {lr: [1e-5, 1e-4, 1e-3]}}
  - {method: align, search: &optimizer {lr: [1e-4, 1e-3], clip_norm: [1, 5]}}
  - {method: align-skip, search: *optimizer}
resources: {device: cuda}
