# Start one job: kubectl apply -k k8s/overlays/gpu-jobs -l job=sweep_skip
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../gpu
components:
  - ../../components/jobs
