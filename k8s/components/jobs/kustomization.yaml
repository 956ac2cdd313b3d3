# A RayJob for each job. Each gets its own copy of the cluster: KubeRay retries only those that own theirs.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - jobs.yaml
patches:
  - target: {kind: RayJob}
    path: shared.yaml
replacements:
  - source: {kind: RayCluster, fieldPath: spec}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.rayClusterSpec]
        options: {create: true}
  - source: {kind: RayCluster, fieldPath: spec.headGroupSpec.template.spec.containers.0.image}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.submitterPodTemplate.spec.containers.0.image]
