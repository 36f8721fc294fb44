# From the repository's root: docker build -f examples/kubernetes/Dockerfile -t IMAGE .
# torch's wheel brings CUDA and NCCL, and the node's driver is mounted into the pod.
FROM python:3.12-slim

# torch.compile needs a compiler, and NCCL the verbs libraries for InfiniBand.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ git ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*

# GKE mounts the driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY conf /source/conf
COPY keepstep /source/keepstep
COPY launch /source/launch
COPY trainer /source/trainer
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[kubernetes,s3]' && rm -rf /source
