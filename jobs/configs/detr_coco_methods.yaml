# The paper's methods with DETR on COCO-C, each given three settings on other images and the spare corruptions.
# It needs `coco` under CTAOD_DATA, with at least 500 val images. It takes about ten hours on one CPU core.
#   python jobs/benchmark_adaptation.py --config jobs/configs/detr_coco_methods.yaml
detector: facebook/detr-resnet-50
source: {path: coco, limit: 335}
streams:
  - {name: coco-c, dataset: {path: coco, limit: 300}, domains: coco-c}
validation:
  - name: spare
    dataset: {path: coco, skip: 300, limit: 200}
    domains: [speckle_noise, gaussian_blur, spatter, saturate]
run: {short_side: 384}
methods:
  - direct
  - {method: norm, search: {prior: [8, 32, 128]}}
  - {method: dua, search: {min_rate: [1e-4, 1e-3, 1e-2]}}
  - {method: actmad, search: {lr: [1e-5, 1e-4, 1e-3]}}
  - {method: mean-teacher, search: {lr: [1e-5, 1e-4, 1e-3]}}
  - {name: align-backbone, method: align, settings: {update: backbone}, search: {lr: [1e-5, 1e-4, 1e-3]}}
  - {name: align-norms, method: align, settings: {update: norms}, search: {lr: [1e-4, 1e-3, 1e-2]}}
  - {method: align, search: {lr: [3e-4, 1e-3, 3e-3]}}
  - {method: align-skip, search: {tau1: [1.1, 3, 10]}}
