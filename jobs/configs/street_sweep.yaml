# The detector of street_frcnn.yaml, trained first if the store lacks it, on corrupted BDD100K and real fog.
#   python jobs/sweep_skip.py --config jobs/configs/street_sweep.yaml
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
search:
  tau1: [30, inf]
  tau2: [1.5]
evenly_skip: [2, 5]
validation: oracle
