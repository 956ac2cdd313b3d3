# The environment of every Ray node, and so of every job.
apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
data:
  CTAOD_STORE: s3://ctaod/store
  CTAOD_DATA: s3://datasets
  AWS_ENDPOINT_URL: http://object-store:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_ACCESS_KEY_ID: jobs
  AWS_EC2_METADATA_DISABLED: "true"
  MLFLOW_TRACKING_URI: http://mlflow:5000
  RAY_JOB_STOP_WAIT_TIME_S: "15"  # `ray job stop` would kill after 3 seconds
