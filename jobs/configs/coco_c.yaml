# The paper's COCO-C stream at full size: 15 corruptions of val2017 at severity 5, then the clean images.
# It needs GPUs, and COCO under CTAOD_DATA as coco/{annotations,train2017,val2017}.
#   python jobs/sweep_skip.py --config jobs/configs/coco_c.yaml
detector: fasterrcnn_resnet50_fpn
source: coco
streams:
  - {name: coco-c, dataset: coco, domains: coco-c}
run: {short_side: 800, batch_size: 4}
search:
  tau1: [1.1, 3, 10, 30, 100, inf]
  tau2: [1.05, 1.5, inf]
evenly_skip: [2, 5, 10, 20]
resources: {device: cuda}
