"""Trains the model from nothing, on data that it makes itself."""

from pathlib import Path

import torch
import typer
from safetensors.torch import load_file

from recipes.shapes import autoencoder, transformer
from recipes.shapes.layout import SIZES, make_tokenizer, write_tensors, write_transformer


def main(folder: Path, autoencoder_steps: int = 3000, rough_steps: int = 5000, exact_steps: int = 3200) -> None:
    """Writes a checkpoint into FOLDER. A course of 0 steps is left out, and what FOLDER has takes its place."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_flush_denormal(True)
    if autoencoder_steps:
        torch.manual_seed(0)
        write_tensors(folder / "ae.safetensors", autoencoder.train(SIZES.latent.vae, autoencoder_steps))
    for steps, is_exact in ((rough_steps, False), (exact_steps, True)):
        if steps:
            torch.manual_seed(0)
            student = transformer.Student(SIZES, make_tokenizer())
            if is_exact:
                learnt = load_file(folder / "ema.safetensors")
                for name, tensor in student.tensors().items():
                    tensor.copy_(learnt[name])
            transformer.train(student, steps, is_exact)
            write_transformer(folder, student.tokenizer, student.tensors())


typer.run(main)
