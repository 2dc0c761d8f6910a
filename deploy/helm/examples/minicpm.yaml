# MiniCPM-V 4.6, which has one stage, at a fixed size.
image: baton:0.1.0-cuda

config:
  models:
    - source: openbmb/MiniCPM-V-4.6
      name: minicpm
      stages:
        ar: {replicas: 2}

autoscaling: {enabled: false}
workerGroups:
  - {name: ar, stages: [ar], gpus: 1x24, cpu: 6, memory: 32Gi, minPods: 2}
