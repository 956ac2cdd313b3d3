# Workers with one GPU each, which may be preemptible. The head tolerates none of these taints.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayCluster}
    patch: |
      - {op: replace, path: /spec/workerGroupSpecs/0/groupName, value: gpu}
      - {op: replace, path: /spec/workerGroupSpecs/0/maxReplicas, value: 8}
      - op: replace
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {cpu: "6", memory: 24Gi, ephemeral-storage: 10Gi}
          limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
      - op: add
        path: /spec/workerGroupSpecs/0/template/spec/tolerations
        value:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
          - {key: kubernetes.azure.com/scalesetpriority, operator: Exists, effect: NoSchedule}
