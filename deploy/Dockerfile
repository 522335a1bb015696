# From the repository's root: docker build --file deploy/Dockerfile --tag shardkeeper .

ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/shardkeeper/bin:$PATH
RUN python -m venv /opt/shardkeeper
WORKDIR /source

# "default" is the current CUDA; or cpu, cu126 or cu129. The CUDA libraries come with torch, and the driver from the host.
ARG TORCH_BUILD=default
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/${TORCH_BUILD}
COPY constraints.txt ./
RUN if [ "$TORCH_BUILD" = default ]; then pip install --constraint constraints.txt torch; \
    else pip install --index-url "$TORCH_INDEX_URL" "$(grep ^torch== constraints.txt)"; fi

COPY pyproject.toml setup.py README.md ./
COPY kernels kernels
COPY launcher launcher
COPY proto proto
COPY shard shard
# The package installs even if its CPU kernels fail to compile, so look for them.
RUN if [ "$TORCH_BUILD" = cpu ]; then extras=ray,tracing,transformers,vision; else extras=all; fi \
    && pip install --constraint constraints.txt ".[$extras]" \
    && ls /opt/shardkeeper/lib/python3*/site-packages/shard_kernels/cpu/_*.so

FROM ${BASE}
ARG TORCH_BUILD=default
# Some builds of torch need the system's OpenMP. Triton compiles C at run time, against the base image's Python.h.
RUN if [ "$TORCH_BUILD" = cpu ]; then compiler=; else compiler="gcc libc6-dev"; fi \
    && apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 $compiler \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 shardkeeper \
    && useradd --uid 10001 --gid 10001 --home-dir /data --no-create-home --shell /usr/sbin/nologin shardkeeper \
    && install --directory --owner 10001 --group 10001 /data
COPY --from=build /opt/shardkeeper /opt/shardkeeper
COPY deploy/healthcheck.py /opt/shardkeeper/healthcheck.py

# Some clusters mount the driver in /usr/local/nvidia, and leave it to the image to look there.
ENV PATH=/opt/shardkeeper/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    HOME=/data \
    HF_HOME=/data \
    LAUNCHER_SERVER__HOST=0.0.0.0 \
    PORT=80
USER 10001:10001
VOLUME /data
EXPOSE 80 81

# The start period allows for a long download, and ends with the first success.
HEALTHCHECK --interval=10s --timeout=15s --retries=6 --start-period=2h \
    CMD ["python", "-I", "/opt/shardkeeper/healthcheck.py"]
ENTRYPOINT ["launcher", "run"]
