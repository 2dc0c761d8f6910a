# MammothModa2 on one GPU of 45 GB, or on two of 32 or more.
models:
  - source: bytedance-research/MammothModa2-Preview
    name: mammoth
    aliases:
      mammoth-draw: {modalities: [image, text]}  # draws in any chat client
    stages:
      ar:
        engine:
          max_model_len: 16384
