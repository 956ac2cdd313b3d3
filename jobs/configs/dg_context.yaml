# The generalization paper's Tables 6, 7 and 11: context shift, both ways.
# It finds `caltech`, `cityscapes` (with CityPersons), `crowdhuman`, `ecp` and `wider-pedestrian` under CTAOD_DATA.
#   python jobs/benchmark_generalization.py --config jobs/configs/dg_context.yaml
splits: context
model:
  backbone: resnet50
  short_side: 1024
  aspect_ratios: [1, 2, 3]
  score_threshold: 0.01
  max_detections: 300
training: {preset: rapt-paper, frozen_stages: 2}
rows:
  - plain
  - iterdet
  - {name: alfnet, settings: {optimizer: adamw, lr: 1e-4}}
  - {name: acsp, objectives: weight-averaging, settings: {optimizer: adamw, lr: 2e-4}}
  - det-advprop
  - {name: lla, settings: {lr: 0.01}}
  - {name: retinanet, settings: {lr: 0.01}}
  - cascade-rcnn
  - crowddet
  - crowddet+rapt
  - rapt
  # As the paper trains it. Its difference from plain training is that of the loss too.
  - {name: rapt-binary, objectives: rapt, settings: {class_loss: binary}}
seeds: [0, 1, 2]
resources: {device: cuda, training_workers: 8, checkpoint_steps: 5000}
