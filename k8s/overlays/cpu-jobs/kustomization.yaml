# Start one job: kubectl apply -k k8s/overlays/cpu-jobs -l job=sweep_skip
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../cpu
components:
  - ../../components/jobs
