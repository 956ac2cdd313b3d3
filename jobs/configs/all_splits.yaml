# RAPT's settings over every shifted split of the generalization paper, on a twentieth of its schedule.
# It needs the datasets of dg_leave_one_out.yaml and dg_random.yaml.
#   python jobs/sweep_rapt.py --config jobs/configs/all_splits.yaml
splits: [leave-one-out, density, context, random]
model: {backbone: resnet50, short_side: 1024, score_threshold: 0.01, max_detections: 300}
training: {preset: rapt-paper, steps: 30000, scored_checkpoints: 3, frozen_stages: 2}
search:
  clusters: [1, 4, 16]
  fourier_features: [1, 5]
  inner_steps: [5, 20]
seeds: [0, 1, 2]
resources: {device: cuda, training_workers: 8, checkpoint_steps: 5000}
