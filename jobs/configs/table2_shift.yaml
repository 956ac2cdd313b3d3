# The adaptation paper's Table 2, from `shift` under CTAOD_DATA.
# Source models are trained first, unless the store has them.
#   python jobs/benchmark_adaptation.py --config jobs/configs/table2_shift.yaml
streams:
  - {name: shift-discrete-resnet50, detector: source_shift_resnet50.yaml, dataset: shift, domains: shift-discrete}
  - {name: shift-continuous-resnet50, detector: source_shift_resnet50.yaml, dataset: shift, domains: shift-continuous}
  - {name: shift-discrete-swin, detector: source_shift_swin.yaml, dataset: shift, domains: shift-discrete}
  - {name: shift-continuous-swin, detector: source_shift_swin.yaml, dataset: shift, domains: shift-continuous}
methods:
  - direct
  - norm
  - dua
  - {method: actmad, search: {lr: [1e-5, 1e-4, 1e-3]}}
  - {method: mean-teacher, search: {lr: [1e-5, 1e-4, 1e-3]}}
  - {method: align, search: &optimizer {lr: [1e-4, 1e-3], clip_norm: [1, 5]}}
  - {method: align-skip, search: *optimizer}
resources: {device: cuda}
