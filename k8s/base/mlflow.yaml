apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  selector: {app: mlflow}
  ports:
    - {name: http, port: 5000}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: mlflow
data:
  # PostgreSQL's client reads the password from PGPASSWORD, so that no address holds it.
  auth.ini: |
    [mlflow]
    default_permission = READ
    database_uri = postgresql+psycopg2://mlflow@postgres/mlflow
    admin_username = admin
    auth_cache_ttl_seconds = 60
  add_jobs_user.py: |
    """Jobs log in as a user who can change only the experiments that it has made."""
    import os

    from mlflow.exceptions import MlflowException
    from mlflow.server.auth.client import AuthServiceClient

    try:
        AuthServiceClient("http://mlflow:5000").create_user("jobs", os.environ["JOBS_PASSWORD"])
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  strategy: {type: Recreate}  # two servers would create the tables at once
  selector:
    matchLabels: {app: mlflow}
  template:
    metadata:
      labels: {app: mlflow}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # they would set MLFLOW_PORT
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mlflow
          image: ctaod
          command:
            - mlflow
            - server
            - --host=0.0.0.0
            - --port=5000
            - --app-name=basic-auth
            - --backend-store-uri=postgresql+psycopg2://mlflow@postgres/mlflow
            - --artifacts-destination=s3://mlflow
            # Any other name gets a 403, and each needs its port. The last two are for `kubectl port-forward`.
            - --allowed-hosts=mlflow:5000,mlflow.ctaod:5000,mlflow.ctaod.svc:5000,mlflow.ctaod.svc.cluster.local:5000,localhost:*,127.0.0.1:*
          env:
            - {name: MLFLOW_WORKERS, value: "2"}
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            - {name: MLFLOW_AUTH_CONFIG_PATH, value: /mnt/config/auth.ini}
            - {name: MLFLOW_S3_ENDPOINT_URL, value: "http://object-store:8333"}
            - {name: XDG_CACHE_HOME, value: /tmp/cache}
            - {name: AWS_DEFAULT_REGION, value: us-east-1}
            - {name: AWS_EC2_METADATA_DISABLED, value: "true"}
            - {name: AWS_ACCESS_KEY_ID, value: mlflow}
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom: {secretKeyRef: {name: credentials, key: s3-mlflow-secret}}
            - name: PGPASSWORD
              valueFrom: {secretKeyRef: {name: credentials, key: postgres-password}}
            - name: MLFLOW_AUTH_ADMIN_PASSWORD
              valueFrom: {secretKeyRef: {name: credentials, key: mlflow-admin-password}}
            - name: MLFLOW_FLASK_SERVER_SECRET_KEY
              valueFrom: {secretKeyRef: {name: credentials, key: mlflow-session-key}}
          ports:
            - {name: http, containerPort: 5000}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          startupProbe: {httpGet: &health {path: /health, port: 5000}, periodSeconds: 5, failureThreshold: 60}
          readinessProbe: {httpGet: *health, timeoutSeconds: 5}
          livenessProbe: {httpGet: *health, timeoutSeconds: 10, failureThreshold: 12}
          volumeMounts:
            - {name: config, mountPath: /mnt/config, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: mlflow}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: mlflow-user
spec:
  backoffLimit: 20  # until the server is up
  ttlSecondsAfterFinished: 60  # a Job cannot be changed, so it must be gone before the next `apply`
  template:
    metadata:
      labels: {app: mlflow-user}
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: add
          image: ctaod
          command: [python, /mnt/config/add_jobs_user.py]
          env:
            - {name: MLFLOW_TRACKING_USERNAME, value: admin}
            - name: MLFLOW_TRACKING_PASSWORD
              valueFrom: {secretKeyRef: {name: credentials, key: mlflow-admin-password}}
            - name: JOBS_PASSWORD
              valueFrom: {secretKeyRef: {name: credentials, key: mlflow-jobs-password}}
          resources:
            requests: {cpu: 100m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /mnt/config, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: mlflow}}
        - {name: tmp, emptyDir: {}}
