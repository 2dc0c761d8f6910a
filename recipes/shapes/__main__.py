"""Trains the model from nothing, on data that it makes itself."""

from pathlib import Path

import torch
import typer

from recipes.shapes import autoencoder, transformer
from recipes.shapes.layout import SIZES, make_tokenizer, write_tensors, write_transformer


def main(folder: Path, autoencoder_steps: int = 3000, transformer_steps: int = 5000) -> None:
    """Writes a checkpoint into FOLDER. With 0 steps, a network that is there already stays."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_flush_denormal(True)
    if autoencoder_steps:
        torch.manual_seed(0)
        write_tensors(folder / "ae.safetensors", autoencoder.train(SIZES.latent.vae, autoencoder_steps))
    if transformer_steps:
        torch.manual_seed(0)
        tokenizer = make_tokenizer()
        write_transformer(folder, tokenizer, transformer.train(SIZES, tokenizer, transformer_steps))


typer.run(main)
