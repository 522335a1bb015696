# Serves on the CPU. For GPUs, add --file deploy/compose.gpu.yaml.
name: shardkeeper

services:
  shardkeeper:
    image: shardkeeper:cpu
    pull_policy: build
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        TORCH_BUILD: cpu
    environment:
      MODEL_ID: ${MODEL_ID:-HuggingFaceTB/SmolLM2-135M-Instruct}
      # An empty one counts as unset.
      NUM_SHARD: ${NUM_SHARD:-}
      LAUNCHER_SERVER__API_KEY: ${LAUNCHER_API_KEY:-}
      LAUNCHER_API_KEY: ${LAUNCHER_API_KEY:-}  # for commands that are run in the container
      HF_TOKEN: ${HF_TOKEN:-}
    # Set LAUNCHER_API_KEY before you publish these beyond loopback.
    ports:
      - "127.0.0.1:8000:80"
      - "127.0.0.1:8001:81"
    volumes:
      - data:/data  # models, and the history of incidents in /data/state
    restart: unless-stopped
    # Longer than supervisor.drain_delay and supervisor.drain_timeout together.
    stop_grace_period: 90s
    shm_size: 1g
    read_only: true
    tmpfs:
      - /tmp:exec,mode=1777
    # Lets the image's user listen on port 80. Docker does that by itself, and podman does not.
    sysctls:
      net.ipv4.ip_unprivileged_port_start: 0
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  data:
