#!/usr/bin/env bash
# Makes the namespace, and random credentials in it. It never replaces them: PostgreSQL and MLflow keep the first.
set -euo pipefail

kubectl apply -f "$(dirname "$0")/base/namespace.yaml"
if [[ -z "$(kubectl -n ctaod get secret credentials --ignore-not-found -o name)" ]]; then
    # Through a pipe, since arguments show in the list of processes.
    for key in auth_token postgres-password mlflow-admin-password mlflow-jobs-password mlflow-session-key \
        s3-jobs-secret s3-mlflow-secret; do
        echo "$key=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')"
    done | kubectl -n ctaod create secret generic credentials --from-env-file=/dev/stdin
fi
