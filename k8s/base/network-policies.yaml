# Nothing passes but name lookups and what the later policies list. `kubectl port-forward` needs no rule.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: only-dns
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]  # to anywhere, for node-local caches
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ray
spec:
  podSelector: &ray
    matchLabels: {ray.io/is-ray-node: "yes"}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{podSelector: *ray}]
  egress:
    - to: [{podSelector: *ray}]
    - to: [{podSelector: {matchLabels: {app: object-store}}}]
      ports: [{port: 8333}]
    - to: [{podSelector: {matchLabels: {app: mlflow}}}]
      ports: [{port: 5000}]
    # Pretrained weights, but no private network and no cloud metadata service.
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
      ports: [{port: 443}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ray-head
spec:
  podSelector:
    matchLabels: {ray.io/node-type: head}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector: {matchLabels: {app: submitter}}
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kuberay-system}}
      ports: [{port: 8265}]
  egress:
    # The autoscaler calls the API server, whose address differs from cluster to cluster. Narrow this to it.
    - to: [{ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}}]
      ports: [{port: 443}, {port: 6443}, {port: 8443}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: submitter
spec:
  podSelector:
    matchLabels: {app: submitter}
  policyTypes: [Egress]
  egress:
    - to: [{podSelector: {matchLabels: {ray.io/node-type: head}}}]
      ports: [{port: 8265}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mlflow
spec:
  podSelector:
    matchLabels: {app: mlflow}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector: {matchLabels: {ray.io/is-ray-node: "yes"}}
        - podSelector: {matchLabels: {app: mlflow-user}}
      ports: [{port: 5000}]
  egress:
    - to: [{podSelector: {matchLabels: {app: postgres}}}]
      ports: [{port: 5432}]
    - to: [{podSelector: {matchLabels: {app: object-store}}}]
      ports: [{port: 8333}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mlflow-user
spec:
  podSelector:
    matchLabels: {app: mlflow-user}
  policyTypes: [Egress]
  egress:
    - to: [{podSelector: {matchLabels: {app: mlflow}}}]
      ports: [{port: 5000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: postgres
spec:
  podSelector:
    matchLabels: {app: postgres}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: mlflow}}}]
      ports: [{port: 5432}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: object-store
spec:
  podSelector:
    matchLabels: {app: object-store}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {ray.io/is-ray-node: "yes"}}
        - podSelector: {matchLabels: {app: mlflow}}
      ports: [{port: 8333}]
