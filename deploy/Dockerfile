# From the repository's root: docker build --file deploy/Dockerfile --tag shardkeeper .

ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/shardkeeper
WORKDIR /source
# The kernels take minutes to compile, so they come first. The install below finds them up to date.
COPY setup.py ./
COPY kernels/shard_kernels/cpu/isa.py kernels/shard_kernels/cpu/
COPY kernels/shard_kernels/cpu/src kernels/shard_kernels/cpu/src
RUN /opt/shardkeeper/bin/pip install --no-cache-dir --upgrade setuptools \
    && /opt/shardkeeper/bin/python setup.py build_ext

COPY pyproject.toml README.md ./
COPY kernels kernels
COPY launcher launcher
COPY proto proto
COPY shard shard
# The package installs even if its CPU kernels fail to compile, so look for them.
RUN /opt/shardkeeper/bin/pip install --no-cache-dir --no-deps --root /package . \
    && ls /package/opt/shardkeeper/lib/python3*/site-packages/shard_kernels/cpu/_*.so

# The dependencies get layers of their own, so that a change to the source does not make gigabytes to push and pull.
ARG TORCH_BUILD=default
RUN if [ "$TORCH_BUILD" = cpu ]; then triton=; else triton=triton; fi \
    && python3 -c 'import sys, tomllib; \
project = tomllib.load(sys.stdin.buffer)["project"]; \
extras = [each for extra in sys.argv[1:] for each in project["optional-dependencies"][extra]]; \
print(*project["dependencies"], *extras, sep="\n")' ray tracing transformers vision $triton \
    < pyproject.toml > requirements.txt

FROM ${BASE}
# "default" is the current CUDA; or cpu, cu126 or cu129. CUDA's libraries come with torch, and the driver from the host.
ARG TORCH_BUILD=default
# Some builds of torch need the system's OpenMP. Triton compiles C at run time, against the base image's Python.h.
# KubeRay starts Ray in a login shell, where /etc/profile sets PATH anew.
RUN if [ "$TORCH_BUILD" = cpu ]; then compiler=; else compiler="gcc libc6-dev"; fi \
    && apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 $compiler \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 shardkeeper \
    && useradd --uid 10001 --gid 10001 --home-dir /data --no-create-home --shell /usr/sbin/nologin shardkeeper \
    && install --directory --owner 10001 --group 10001 /data \
    && python3 -m venv /opt/shardkeeper \
    && echo 'PATH=/opt/shardkeeper/bin:$PATH' > /etc/profile.d/shardkeeper.sh
ENV PATH=/opt/shardkeeper/bin:$PATH

# If this is empty, torch comes from wherever pip is configured to look.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/${TORCH_BUILD}
COPY constraints.txt /opt/shardkeeper/
RUN if [ "$TORCH_BUILD" = default ]; \
    then pip install --no-cache-dir --constraint /opt/shardkeeper/constraints.txt torch; \
    else pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} \
        "$(grep ^torch== /opt/shardkeeper/constraints.txt)"; fi
COPY --from=build /source/requirements.txt /opt/shardkeeper/
RUN pip install --no-cache-dir --constraint /opt/shardkeeper/constraints.txt \
    --requirement /opt/shardkeeper/requirements.txt

COPY --from=build /package/opt/shardkeeper /opt/shardkeeper
COPY deploy/healthcheck.py /opt/shardkeeper/healthcheck.py

# Some clusters mount the driver in /usr/local/nvidia, and leave it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    HOME=/data \
    HF_HOME=/data \
    STATE_DIRECTORY=/data/state \
    LAUNCHER_SERVER__HOST=0.0.0.0 \
    LAUNCHER_URL=http://localhost:80 \
    PORT=80
USER 10001:10001
VOLUME /data
EXPOSE 80 81

# The start period allows for a long download, and ends with the first success.
HEALTHCHECK --interval=10s --timeout=15s --retries=6 --start-period=2h \
    CMD ["python", "-I", "/opt/shardkeeper/healthcheck.py"]
ENTRYPOINT ["launcher", "run"]
