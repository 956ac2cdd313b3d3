# The three sweeps over all streams and splits. The car detectors that never saw KITTI then adapt to its weather.
#   python jobs/sweep_all.py --config jobs/configs/everything.yaml
sweeps:
  skip: all_streams.yaml
  adaptor: tables3to5_ablations.yaml
  rapt: all_splits.yaml
chain:
  splits: leave-out-kitti
  streams:
    - {name: kitti-weather, dataset: {path: kitti, class_map: car}, domains: kitti-weather}
  methods: [align, align-skip]
resources: {device: cuda, training_workers: 8, checkpoint_steps: 5000}
