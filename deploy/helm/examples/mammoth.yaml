# MammothModa2, whose grids keep the ar stage busiest. Its engine spans two GPUs, and hands over by RDMA.
image: baton:0.1.0-cuda

config:
  models:
    - source: bytedance-research/MammothModa2-Preview
      name: mammoth
      stages:
        ar:
          max_replicas: 3
          target_load: 16
          engine: {max_model_len: 16384, tensor_parallel_size: 2}
        diffusion: {max_replicas: 2}

workerGroups:
  - {name: ar, stages: [ar], gpus: 2xl40s, cpu: 12, memory: 64Gi, maxPods: 3}
  - {name: diffusion, stages: [diffusion], gpus: 1xl40s, cpu: 6, memory: 32Gi, maxPods: 2}

rdma: {enabled: true}
