# The adaptation paper's Table 6, from `kitti` under CTAOD_DATA.
# Source models are trained first, unless the store has them.
#   python jobs/benchmark_adaptation.py --config jobs/configs/table6_kitti.yaml
streams:
  - {name: kitti-weather-resnet50, detector: source_kitti_resnet50.yaml, dataset: kitti, domains: kitti-weather}
  - {name: kitti-weather-swin, detector: source_kitti_swin.yaml, dataset: kitti, domains: kitti-weather}
methods:
  - direct
  - norm
  - dua
  - {method: actmad, search: {lr: [1e-5, 1e-4, 1e-3]}}
  - {method: mean-teacher, search: {lr: [1e-5, 1e-4, 1e-3]}}
  - {method: align, search: &optimizer {lr: [1e-4, 1e-3], clip_norm: [1, 5]}}
  - {method: align-skip, search: *optimizer}
resources: {device: cuda}
