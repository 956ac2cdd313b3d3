apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ctaod
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token, secretName: credentials}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300  # a job's stages hand over within this
    securityContext: &confined
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0"  # it runs the drivers, and no trial
      object-store-memory: "2000000000"
    template:
      metadata:
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          karpenter.sh/do-not-disrupt: "true"
      spec:
        enableServiceLinks: false
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: ctaod
            envFrom: &settings
              - configMapRef: {name: settings}
            env:
              - &s3
                name: AWS_SECRET_ACCESS_KEY
                valueFrom: {secretKeyRef: {name: credentials, key: s3-jobs-secret}}
              # Only drivers log to MLflow.
              - {name: MLFLOW_TRACKING_USERNAME, value: jobs}
              - name: MLFLOW_TRACKING_PASSWORD
                valueFrom: {secretKeyRef: {name: credentials, key: mlflow-jobs-password}}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            resources:
              requests: {cpu: "2", memory: 12Gi, ephemeral-storage: 30Gi}
              limits: {memory: 12Gi}
            securityContext: *confined
            readinessProbe:
              httpGet: &health {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 12
            livenessProbe: &patient  # a node that is only busy must not be killed
              httpGet: *health
              initialDelaySeconds: 30
              periodSeconds: 10
              timeoutSeconds: 10
              failureThreshold: 30
            volumeMounts: &mounts
              - {name: cache, mountPath: /mnt/cache}
              - {name: tmp, mountPath: /tmp}
              - {name: shared-memory, mountPath: /dev/shm}
        volumes: &volumes
          - {name: cache, emptyDir: {}}
          - {name: tmp, emptyDir: {}}
          - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
  workerGroupSpecs:
    - groupName: workers
      minReplicas: 0
      maxReplicas: 4
      rayStartParams:
        object-store-memory: "2000000000"
      template:
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: *user
          containers:
            - name: ray
              image: ctaod
              envFrom: *settings
              env: [*s3]
              resources:
                requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 30Gi}
                limits: {cpu: "4", memory: 16Gi}
              securityContext: *confined
              readinessProbe: {httpGet: *health, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 12}
              livenessProbe: *patient
              volumeMounts: *mounts
          volumes: *volumes
