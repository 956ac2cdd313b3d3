apiVersion: ray.io/v1
kind: RayJob
metadata: {name: sweep-skip, namespace: ctaod, labels: {job: sweep_skip}}
spec:
  entrypoint: python jobs/sweep_skip.py
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: sweep-adaptor, namespace: ctaod, labels: {job: sweep_adaptor}}
spec:
  entrypoint: python jobs/sweep_adaptor.py
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: sweep-rapt, namespace: ctaod, labels: {job: sweep_rapt}}
spec:
  entrypoint: python jobs/sweep_rapt.py
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: sweep-all, namespace: ctaod, labels: {job: sweep_all}}
spec:
  entrypoint: python jobs/sweep_all.py
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: train-source, namespace: ctaod, labels: {job: train_source}}
spec:
  entrypoint: python jobs/train_source.py
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: benchmark-adaptation, namespace: ctaod, labels: {job: benchmark_adaptation}}
spec:
  entrypoint: python jobs/benchmark_adaptation.py
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: benchmark-generalization, namespace: ctaod, labels: {job: benchmark_generalization}}
spec:
  entrypoint: python jobs/benchmark_generalization.py
