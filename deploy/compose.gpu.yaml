# docker compose --file deploy/compose.yaml --file deploy/compose.gpu.yaml up
services:
  shardkeeper:
    image: shardkeeper:${TORCH_BUILD:-default}
    build:
      args:
        TORCH_BUILD: ${TORCH_BUILD:-default}
    environment:
      LAUNCHER_SHARDS__DEVICE: cuda
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
