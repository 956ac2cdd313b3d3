# DETR over two corruptions of 300 COCO images, then the clean ones: a size that a CPU finishes.
#   python jobs/sweep_skip.py --config jobs/configs/detr_coco_small.yaml
detector: facebook/detr-resnet-50
source: {path: coco, limit: 335}
streams:
  - name: coco-c-short
    dataset: {path: coco, limit: 300}
    domains: [gaussian_noise, pixelate, clean]
run: {short_side: 384}
search:
  tau1: [10, inf]
  tau2: [1.5, 4]
evenly_skip: [4]
validation: oracle
