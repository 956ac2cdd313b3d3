apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ctaod
resources:
  - namespace.yaml
  - settings.yaml
  - ray-cluster.yaml
  - mlflow.yaml
  - postgres.yaml
  - object-store.yaml
  - network-policies.yaml
images:
  - name: ctaod
    newName: registry.example/ctaod  # yours
    newTag: 0.1.0
