# BAGEL on one GPU of 45 GB, such as an L40S, or on two of 40. With a third, make diffusion's replicas 2.
models:
  - source: ByteDance-Seed/BAGEL-7B-MoT
    name: bagel
    options:
      editing: true
      native_size: true  # Open WebUI asks for 512x512, at which the model is blurry
    aliases:
      bagel-draw: {modalities: [image, text]}  # draws in any chat client
      bagel-think: {think: true}
    stages:
      diffusion:
        replicas: 1
