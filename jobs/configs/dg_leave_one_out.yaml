# The generalization paper's Table 1, on cars.
# It finds `bdd100k`, `cityscapes`, `sim10k` and `kitti` under CTAOD_DATA.
#   python jobs/benchmark_generalization.py --config jobs/configs/dg_leave_one_out.yaml
splits: leave-one-out
model: {backbone: resnet50, short_side: 1024}
training: {preset: rapt-paper, frozen_stages: 2}
rows:
  - plain
  - {name: retinanet, settings: {lr: 0.01}}
  - jigen
  - rsc
  - stablenet
  - rapt
  # As the paper trains it. Its difference from plain training is that of the loss too.
  - {name: rapt-binary, objectives: rapt, settings: {class_loss: binary}}
seeds: [0, 1, 2]
resources: {device: cuda, training_workers: 8, checkpoint_steps: 5000}
