# Every Ray pod's image. From the repository's root:
#   docker build -f k8s/images/ray.Dockerfile -t repairgym .
# For a cluster without GPUs, add --build-arg EXTRAS=swebench --build-arg TORCH=cpu
FROM python:3.11-slim-bookworm
ARG EXTRAS=vllm,swebench
ARG TORCH=
# bubblewrap's sandbox sees /usr, so the languages go there. KubeRay's probes use wget.
# NCCL loads the verbs libraries where a pod has RDMA, and without them it falls back to TCP.
RUN apt-get update && apt-get install -y --no-install-recommends \
      bubblewrap git gcc g++ default-jdk-headless junit4 nodejs libnuma1 wget \
      libibverbs1 ibverbs-providers ibverbs-utils librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=target=/source \
    cp -r /source /tmp/source && pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --compile-bytecode ${TORCH:+--torch-backend $TORCH} "/tmp/source[$EXTRAS]" \
    && rm -rf /tmp/source
RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
ENV RAY_USAGE_STATS_ENABLED=0
# GKE mounts the NVIDIA driver and nvidia-smi here. Other clusters' container toolkit puts them on the usual paths.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
