# The adaptation paper's Tables 3, 4 and 5, from `coco` and `shift` under CTAOD_DATA.
# Source models are trained first, unless the store has them.
#   python jobs/sweep_adaptor.py --config jobs/configs/tables3to5_ablations.yaml
streams:
  - {name: coco-c-resnet50, detector: source_coco_resnet50.yaml, dataset: coco, domains: coco-c}
  - {name: shift-discrete-resnet50, detector: source_shift_resnet50.yaml, dataset: shift, domains: shift-discrete}
  - {name: shift-continuous-resnet50, detector: source_shift_resnet50.yaml, dataset: shift, domains: shift-continuous}
  - {name: coco-c-swin, detector: source_coco_swin.yaml, dataset: coco, domains: coco-c}
  - {name: shift-discrete-swin, detector: source_shift_swin.yaml, dataset: shift, domains: shift-discrete}
  - {name: shift-continuous-swin, detector: source_shift_swin.yaml, dataset: shift, domains: shift-continuous}
update: [backbone, norms, adaptors]
losses: [image, unweighted, weighted]
r: [1, 2, 4, 8, 16, 32, 64]
search: {lr: [1e-4, 1e-3]}
resources: {device: cuda}
