apiVersion: v1
kind: Service
metadata:
  name: postgres
spec:
  selector: {app: postgres}
  ports:
    - {name: postgres, port: 5432}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgres
spec:
  serviceName: postgres
  selector:
    matchLabels: {app: postgres}
  template:
    metadata:
      labels: {app: postgres}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:18.6
          # The image's own start would give MLflow the superuser. Here that one cannot log in over the network.
          command:
            - sh
            - -ec
            - |
              if [ ! -d /mnt/volume/data ]; then
                rm -rf /mnt/volume/new
                initdb --pgdata=/mnt/volume/new --username=postgres --encoding=UTF8 --auth=reject
                printf 'host mlflow mlflow all scram-sha-256\nlocal all postgres peer\n' > /mnt/volume/new/pg_hba.conf
                printf "CREATE ROLE mlflow LOGIN PASSWORD '%s'\nCREATE DATABASE mlflow OWNER mlflow\n" "$MLFLOW_PASSWORD" |
                  postgres --single -D /mnt/volume/new -c exit_on_error=on -c log_min_error_statement=panic postgres
                mv /mnt/volume/new /mnt/volume/data
              fi
              chmod 700 /mnt/volume/data
              exec postgres -D /mnt/volume/data -c listen_addresses=0.0.0.0 -c unix_socket_directories=/tmp
          env:
            - name: MLFLOW_PASSWORD
              valueFrom: {secretKeyRef: {name: credentials, key: postgres-password}}
          ports:
            - {name: postgres, containerPort: 5432}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          readinessProbe:
            exec: {command: [pg_isready, --host=127.0.0.1, --username=mlflow]}
            timeoutSeconds: 5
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
          requests: {storage: 20Gi}
