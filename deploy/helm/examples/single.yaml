# BAGEL in one pod, without KubeRay.
mode: single
image: baton:0.1.0-cuda

config:
  models:
    - {source: ByteDance-Seed/BAGEL-7B-MoT, name: bagel}

single: {gpus: 1x80, cpu: 12, memory: 96Gi, strategy: Recreate}
cache: {size: 100Gi, accessMode: ReadWriteOnce}
