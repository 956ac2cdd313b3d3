apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
components:
  - ../../components/gpu
  - ../../components/volumes  # leave it out if the cluster has no ReadWriteMany storage
