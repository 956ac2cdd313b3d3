# Datasets on a volume that all nodes share, and a cache that outlives them. Both need ReadWriteMany storage.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claims.yaml
patches:
  - target: {kind: ConfigMap, name: settings}
    patch: |
      - {op: replace, path: /data/CTAOD_DATA, value: /mnt/data}
  - target: {kind: RayCluster}
    patch: |
      - op: replace
        path: /spec/headGroupSpec/template/spec/volumes/0
        value: {name: cache, persistentVolumeClaim: {claimName: cache}}
      - op: replace
        path: /spec/workerGroupSpecs/0/template/spec/volumes/0
        value: {name: cache, persistentVolumeClaim: {claimName: cache}}
      - op: add
        path: /spec/headGroupSpec/template/spec/volumes/-
        value: {name: datasets, persistentVolumeClaim: {claimName: datasets}}
      - op: add
        path: /spec/workerGroupSpecs/0/template/spec/volumes/-
        value: {name: datasets, persistentVolumeClaim: {claimName: datasets}}
      - op: add
        path: /spec/headGroupSpec/template/spec/containers/0/volumeMounts/-
        value: {name: datasets, mountPath: /mnt/data}
      - op: add
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/volumeMounts/-
        value: {name: datasets, mountPath: /mnt/data, readOnly: true}
