# SeaweedFS, with the buckets `ctaod` (the store), `datasets` and `mlflow` (artifacts).
apiVersion: v1
kind: Service
metadata:
  name: object-store
spec:
  selector: {app: object-store}
  ports:
    - {name: s3, port: 8333}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: object-store
spec:
  serviceName: object-store
  selector:
    matchLabels: {app: object-store}
  template:
    metadata:
      labels: {app: object-store}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: seaweedfs
          image: chrislusf/seaweedfs:4.09  # 4.12 to 4.20 can spin on a core, reconnecting to themselves
          # Its other servers have no login, so they listen on loopback.
          command:
            - sh
            - -ec
            - |
              cat > /tmp/s3.json <<END
              {"identities": [
                {"name": "jobs", "credentials": [{"accessKey": "jobs", "secretKey": "$JOBS_SECRET"}],
                 "actions": ["Read:ctaod", "Write:ctaod", "List:ctaod", "Read:datasets", "Write:datasets", "List:datasets"]},
                {"name": "mlflow", "credentials": [{"accessKey": "mlflow", "secretKey": "$MLFLOW_SECRET"}],
                 "actions": ["Read:mlflow", "Write:mlflow", "List:mlflow"]}
              ]}
              END
              cd /tmp
              (
                for bucket in ctaod datasets mlflow; do
                  until echo s3.bucket.list | weed shell -master=127.0.0.1:9333 | grep -qw $bucket; do
                    echo "s3.bucket.create -name $bucket" | weed shell -master=127.0.0.1:9333 || sleep 1
                  done
                done
                touch /tmp/has-buckets
              ) &
              exec weed server -dir=/mnt/volume -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false \
                -master.volumeSizeLimitMB=1024 -volume.max=0 \
                -s3 -s3.ip.bind=0.0.0.0 -s3.config=/tmp/s3.json -s3.iam=false -s3.port.iceberg=0
          env:
            # The image's own filer.toml would keep the objects' names outside the volume.
            - {name: WEED_LEVELDB2_DIR, value: /mnt/volume/filerldb2}
            - name: JOBS_SECRET
              valueFrom: {secretKeyRef: {name: credentials, key: s3-jobs-secret}}
            - name: MLFLOW_SECRET
              valueFrom: {secretKeyRef: {name: credentials, key: s3-mlflow-secret}}
          ports:
            - {name: s3, containerPort: 8333}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          startupProbe:
            exec: {command: [test, -e, /tmp/has-buckets]}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe: {httpGet: &health {path: /healthz, port: 8333}, timeoutSeconds: 5}
          livenessProbe: {httpGet: *health, timeoutSeconds: 10, failureThreshold: 12}
          volumeMounts:
            - {name: data, mountPath: /mnt/volume}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 250Gi}
