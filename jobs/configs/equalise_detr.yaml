# `equalise` beside Direct-Test and a tuned `align`, with DETR: COCO-C, ten rounds of it, single frames,
# and real fog and night. It needs `coco`, `dawn` and `bdd100k` under CTAOD_DATA, and is meant for a GPU.
#   python jobs/benchmark_adaptation.py --config jobs/configs/equalise_detr.yaml
detector: facebook/detr-resnet-50
source: {path: coco, limit: 335}
streams:
  - {name: corruptions, dataset: {path: coco, limit: 300}, domains: coco-c}
  - {name: ten-rounds, dataset: {path: coco, limit: 50}, domains: coco-c, rounds: 10}
  - {name: single-frames, dataset: {path: coco, limit: 300}, domains: coco-c, run: {batch_size: 1}}
  - name: real
    dataset: {path: coco, limit: 300}
    domains:
      - {name: dawn-fog, dataset: dawn/Fog}
      - {name: bdd100k-night, dataset: {path: bdd100k, where: {timeofday: night}, limit: 100}}
      - clean
validation:
  - name: spare
    dataset: {path: coco, skip: 300, limit: 200}
    domains: [speckle_noise, gaussian_blur, spatter, saturate]
run: {short_side: 384}
methods:
  - direct
  - equalise
  - {method: align, search: {lr: [1e-4, 3e-4, 1e-3, 3e-3]}}
