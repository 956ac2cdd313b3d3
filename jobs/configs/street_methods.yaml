# Adaptors against the whole backbone, with the detector and the stream of street_sweep.yaml.
#   python jobs/benchmark_adaptation.py --config jobs/configs/street_methods.yaml
detector: street_frcnn.yaml
source: {path: bdd100k, limit: 160}
streams:
  - name: streets
    dataset: {path: bdd100k, limit: 100}
    domains:
      - gaussian_noise
      - contrast
      - pixelate
      - {name: dawn-fog, dataset: {path: dawn/Fog, limit: 200}}
      - clean
validation:
  - name: spare
    dataset: {path: bdd100k, split: train, skip: 160, limit: 40}
    domains: [speckle_noise, gaussian_blur, spatter, saturate]
methods:
  - direct
  - {name: adaptors, method: align, search: {lr: [1e-4, 1e-3, 1e-2]}}
  - {name: backbone, method: align, settings: {update: backbone}, search: {lr: [1e-5, 1e-4, 1e-3]}}
