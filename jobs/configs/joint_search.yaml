# Optuna searches tau1, tau2, r and the learning rate together, for mAP and FPS, over two validation
# streams at once. The recommended setting then runs on other images.
#   python jobs/sweep_skip.py --config jobs/configs/joint_search.yaml
detector: facebook/detr-resnet-50
source: coco
streams:
  - {name: coco-c, dataset: {path: coco, skip: 1000}, domains: coco-c}
validation:
  - {name: severe, dataset: {path: coco, limit: 1000}, domains: coco-c-validation, severity: 5}
  - {name: mild, dataset: {path: coco, limit: 1000}, domains: coco-c-validation, severity: 2}
report: chosen
prune: 0.03
sampler: tpe
points: 40
search:
  tau1: {low: 1, high: 300, log: true}
  tau2: {low: 1.01, high: 4, log: true}
  r: [8, 32]
  lr: {low: 1e-4, high: 1e-2, log: true}
