# The streams of equalise_detr.yaml on BDD100K, with the Faster R-CNN of street_frcnn.yaml.
#   python jobs/benchmark_adaptation.py --config jobs/configs/equalise_street.yaml
detector: street_frcnn.yaml
source: {path: bdd100k, skip: 60, limit: 140}
streams:
  - {name: corruptions, dataset: {path: bdd100k, limit: 100}, domains: coco-c}
  - {name: ten-rounds, dataset: {path: bdd100k, limit: 50}, domains: coco-c, rounds: 10}
  - {name: single-frames, dataset: {path: bdd100k, limit: 100}, domains: coco-c, run: {batch_size: 1}}
  - name: real
    dataset: {path: bdd100k, limit: 100}
    domains:
      - {name: dawn-fog, dataset: dawn/Fog}
      - {name: bdd100k-night, where: {timeofday: night}}
      - clean
validation:
  - name: spare
    dataset: {path: bdd100k, split: train, limit: 60}
    domains: [speckle_noise, gaussian_blur, spatter, saturate]
methods:
  - direct
  - equalise
  - {method: align, search: {lr: [1e-4, 3e-4, 1e-3, 3e-3]}}
