# A head with the gateway, and a container with one GPU for each kind of stage: `docker compose -f compose.split.yaml up`.
name: baton

include:
  - monitoring/compose.yaml

x-environment: &environment
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a long random text}
  HF_TOKEN:

x-node: &node
  image: baton:${TAG:-0.1.0}-cuda
  volumes: ["cache:/cache"]
  shm_size: 4gb  # 1 for Ray's object store, and the rest for UCX and the workers of engines
  restart: unless-stopped

x-worker: &worker
  <<: *node
  pull_policy: never  # the head builds it
  environment: *environment
  healthcheck: {disable: true}  # `baton node` ends when its Ray does

services:
  head:
    <<: *node
    build: {context: .., dockerfile: docker/Dockerfile, target: cuda}
    command: [node, --head, --serve, /etc/baton/baton.yaml]
    environment:
      <<: *environment
      BATON_API_KEY:
      BATON_NO_AUTH:
      BATON_PUBLISHED_AT: ${LISTEN:-127.0.0.1:8000}  # beyond loopback, a server without a key makes one
      BATON_CLUSTER: >-
        {"groups": {
          "ar": {"stages": ["ar"], "gpus": "1x${GPU_GB:-80}"},
          "second": {"stages": ["diffusion", "acoustic"], "gpus": "1x${GPU_GB:-80}"}}}
    configs: [{source: baton, target: /etc/baton/baton.yaml}]
    networks: {default: {aliases: [baton]}}
    ports: ["${LISTEN:-127.0.0.1:8000}:8000"]
    stop_grace_period: 130s  # more than drain_seconds
    depends_on: [ar, second]  # so that they stop after it has drained, and need not drain themselves

  ar:
    <<: *worker
    command: [node, --address, "head:6379", --drain-seconds, "0", --group, ar]
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["${AR_GPU:-0}"], capabilities: [gpu]}]}}}

  second:
    <<: *worker
    command: [node, --address, "head:6379", --drain-seconds, "0", --group, second]
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["${SECOND_GPU:-1}"], capabilities: [gpu]}]}}}

configs:
  baton: {file: "${CONFIG:-./bagel.yaml}"}

volumes:
  cache:
