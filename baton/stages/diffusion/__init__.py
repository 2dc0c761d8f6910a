"""The `diffusion` stage: denoises many images at once, a step at a time."""
