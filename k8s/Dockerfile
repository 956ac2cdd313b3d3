# From the repository's root: docker build -f k8s/Dockerfile -t REGISTRY/ctaod:0.1.0 .
# One image for Ray and MLflow. PyTorch brings its CUDA libraries; the driver comes from the node.
FROM python:3.14.8-slim-bookworm

# OpenCV's libraries, and the compiler with which Triton and torch.compile build kernels.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgl1 libglib2.0-0 g++ \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group --no-create-home --home-dir /tmp ctaod

# A submitted job starts in the head's folder, so `ray job submit -- python jobs/sweep_skip.py` needs no upload.
WORKDIR /opt/ctaod

# The dependencies first: they are gigabytes, and change less often than the code.
COPY pyproject.toml constraints.txt README.md ./
RUN pip install --no-cache-dir --constraint constraints.txt --editable ".[server]"
COPY ctaod_core ctaod_core
COPY dashboards dashboards
COPY platform platform
COPY jobs jobs
RUN pip install --no-cache-dir --no-deps --editable . && python -m compileall -q .

# With its usage statistics off, Ray would still report that they are off.
ENV HOME=/tmp \
    XDG_CACHE_HOME=/mnt/cache \
    NUMBA_CACHE_DIR=/mnt/cache/numba \
    TRITON_CACHE_DIR=/mnt/cache/triton \
    TORCHINDUCTOR_CACHE_DIR=/mnt/cache/inductor \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    DO_NOT_TRACK=1
USER 1000:1000
CMD ["ctaod", "--help"]
