# An image for `launcher=kubernetes`. PyTorch's wheels bring CUDA and NCCL, and the node brings the driver.
FROM python:3.12-slim

# torch.compile and Triton build their launchers with a C++ compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

COPY . /src
# Add `gcsfs` for gs:// URLs, and your plugins.
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[s3,parquet,tensorboard,fla]"

ENV PYTHONUNBUFFERED=1
WORKDIR /work
