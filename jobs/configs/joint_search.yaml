# Optuna searches tau1, tau2, r and the learning rate together, for mAP and FPS, over two streams at once.
#   python jobs/sweep_skip.py --config jobs/configs/joint_search.yaml
detector: facebook/detr-resnet-50
source: coco
streams:
  - {name: severe, dataset: {path: coco, limit: 1000}, domains: coco-c-validation, severity: 5}
  - {name: mild, dataset: {path: coco, limit: 1000}, domains: coco-c-validation, severity: 2}
sampler: tpe
points: 40
search:
  tau1: {low: 1, high: 300, log: true}
  tau2: {low: 1.01, high: 4, log: true}
  r: [8, 32]
  lr: {low: 1e-4, high: 1e-2, log: true}
