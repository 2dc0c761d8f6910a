# Voxtral TTS. The codec is small, and shares a GPU with the engine. The weights are not for commercial use.
image: baton:0.1.0-cuda

config:
  models:
    - source: mistralai/Voxtral-4B-TTS-2603
      name: voxtral
      stages:
        ar: {max_replicas: 4}
        acoustic: {max_replicas: 4}

workerGroups:
  - {name: speech, stages: [ar, acoustic], gpus: 1x24, cpu: 6, memory: 32Gi, maxPods: 4}
