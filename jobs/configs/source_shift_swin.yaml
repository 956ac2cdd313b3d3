# The adaptation paper's Swin-T source model for SHIFT, from `shift` under CTAOD_DATA.
#   python jobs/train_source.py --config jobs/configs/source_shift_swin.yaml
detector:
  classes: [pedestrian, car, truck, bus, motorcycle, bicycle]
  datasets:
    - {path: shift, split: discrete images train, where: {weather_coarse: clear, timeofday_coarse: daytime}}
  model: {backbone: swin-t, short_side: 800}
  training:
    steps: 30000
    batch_size: 8
    optimizer: adamw
    lr: 1e-4
    weight_decay: 0.05
    warmup_steps: 1000
    short_sides: [640, 800]
    long_side: 1333
streams:
  - {name: shift-discrete, dataset: shift, domains: shift-discrete}
