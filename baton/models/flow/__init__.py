"""What the image models share that are a Qwen text encoder, a denoiser of diffusers' and a VAE."""
