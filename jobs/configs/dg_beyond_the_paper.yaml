# The cheap additions and a DINOv2 backbone, alone and with RAPT, on the datasets of dg_leave_one_out.yaml.
#   python jobs/benchmark_generalization.py --config jobs/configs/dg_beyond_the_paper.yaml
splits: leave-one-out
model: {backbone: resnet50, short_side: 800}
training: {steps: 90000, optimizer: adamw, lr: 1e-4, weight_decay: 0.05, frozen_stages: 1, scored_checkpoints: 10}
rows:
  - plain
  - norm-perturbation
  - corruption
  - haze
  - weight-averaging
  - corruption+norm-perturbation+weight-averaging
  - corruption+norm-perturbation+weight-averaging+rapt
  - {name: dinov2, objectives: plain, settings: {backbone: dinov2-b, backbone_lr_factor: 0.1}}
held_out_corruptions: [speckle_noise, gaussian_blur, spatter, saturate]
seeds: [0, 1, 2]
resources: {device: cuda, training_workers: 8, checkpoint_steps: 5000}
