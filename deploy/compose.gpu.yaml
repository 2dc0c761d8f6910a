# The same container on all GPUs: `docker compose -f compose.yaml -f compose.gpu.yaml up`.
services:
  baton:
    image: baton:${TAG:-0.1.0}-cuda
    build: {target: cuda}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, count: all, capabilities: [gpu]}]}}}
