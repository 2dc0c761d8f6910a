# BAGEL for production: each stage on GPUs of its own, drawing that scales, two gateways, and all that surrounds them.
# It needs the Secret baton-keys, a Gateway called public, a storage class shared-files, and the Prometheus operator.
image: baton:0.1.0-cuda

config:
  logs: {format: json}
  models:
    - source: ByteDance-Seed/BAGEL-7B-MoT
      name: bagel
      stages:
        ar: {max_replicas: 2}
        diffusion: {replicas: 2, max_replicas: 8}

gateways: 2
workerGroups:
  - {name: gateway, stages: [gateway], cpu: 4, memory: 16Gi, minPods: 2}
  - name: ar
    stages: [ar]
    gpus: 1xl40s
    cpu: 8
    memory: 64Gi
    maxPods: 2
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-L40S}
    tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  - name: diffusion
    stages: [diffusion]
    gpus: 1xh100
    cpu: 8
    memory: 64Gi
    minPods: 2
    maxPods: 8
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
    tolerations: [{key: nvidia.com/gpu, operator: Exists}]

apiKey: {secret: baton-keys}
cache: {size: 100Gi, storageClass: shared-files}
httpRoute: {enabled: true, host: baton.example.com, parentRefs: [{name: public}]}
monitoring: {enabled: true}
