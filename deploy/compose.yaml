# One container, on the CPU: `docker compose up`. CONFIG names another configuration file.
name: baton

include:
  - monitoring/compose.yaml

services:
  baton:
    image: baton:${TAG:-0.1.0}-cpu
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    command: [serve, --config, /etc/baton/baton.yaml]
    environment:
      BATON_API_KEY:
      BATON_NO_AUTH:
      BATON_PUBLISHED_AT: ${LISTEN:-127.0.0.1:8000}  # beyond loopback, a server without a key makes one
      HF_TOKEN:
    configs: [{source: baton, target: /etc/baton/baton.yaml}]
    volumes: ["cache:/cache"]
    ports: ["${LISTEN:-127.0.0.1:8000}:8000"]
    shm_size: 4gb  # 1 for Ray's object store, and the rest for UCX and the workers of engines
    stop_grace_period: 130s  # more than drain_seconds
    restart: unless-stopped

configs:
  baton: {file: "${CONFIG:-./defaults.yaml}"}

volumes:
  cache:
