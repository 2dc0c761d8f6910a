# MiniCPM-V 4.6 on one GPU of 24 GB or less.
models:
  - source: openbmb/MiniCPM-V-4.6
    name: minicpm
    aliases:
      minicpm-detail: {mm_processor_kwargs: {downsample_mode: 4x}}  # for small print
      minicpm-video: {mm_processor_kwargs: {videos_kwargs: {max_slice_nums: 1}}}  # so that a long video fits
