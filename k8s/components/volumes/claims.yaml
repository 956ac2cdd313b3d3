apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: datasets
  namespace: ctaod
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 500Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: cache
  namespace: ctaod
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 150Gi}
