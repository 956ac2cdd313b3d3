# The paper's claims with a small Swin, on synthetic scenes. It needs no download.
#   python jobs/benchmark_adaptation.py --config jobs/configs/synthetic_swin.yaml
detector:
  classes: [car, person]
  datasets: [{scenes: {images: 800, split: train}}]
  model:
    backbone: swin-mini
    short_side: 128
    pyramid_channels: 32
    anchor_sizes: [16, 32, 64, 128, 256]
    proposals: 48
    training_proposals: 64
    training_regions: 32
    canonical_size: 96
    head_widths: [128, 128]
  training:
    {steps: 800, batch_size: 8, optimizer: adamw, lr: 1e-3, weight_decay: 0.05, warmup_steps: 50, pretrained: false}
streams:
  - {name: synthetic-discrete, domains: synthetic-discrete}
methods:
  - direct
  - {name: adaptors, method: align, search: {lr: [1e-4, 1e-3, 1e-2]}}
  - {name: backbone, method: align, settings: {update: backbone}, search: {lr: [1e-5, 1e-4, 1e-3]}}
  - {name: skip-30, method: align-skip, settings: {tau1: 30, tau2: 4}}
  - {name: skip-100, method: align-skip, settings: {tau1: 100, tau2: 4}}
  - {name: skip-inf, method: align-skip, settings: {tau1: inf, tau2: 1.5}}
  - {name: every-2, method: evenly-skip, settings: {every: 2}}
  - {name: every-3, method: evenly-skip, settings: {every: 3}}
  - {name: every-5, method: evenly-skip, settings: {every: 5}}
