"""A few steps and a decode before a replica reports ready, so that no request waits for a compiler or a library."""

import torch

from baton.models.family import DrawRequest, Family, Turn
from baton.models.painter import Context, Painter
from baton.models.size import SizeWish

# On a GPU, the default size also shows that its memory is there. A CPU would take minutes over that.
SIZES = {"cuda": (SizeWish(), SizeWish(256, 256)), "cpu": (SizeWish(32, 32), SizeWish(48, 32))}


@torch.inference_mode()
def warm_up(painter: Painter, family: Family, device: torch.device, dtype: torch.dtype) -> None:
    """Steps one canvas alone and then two together, since a compiler treats a batch of one apart."""
    canvases = []
    layers, *row = painter.row_shape
    for wish in SIZES[device.type]:
        plan = family.plan_drawing(DrawRequest([Turn("user", ["a"])], wish, [0], {}))
        [prompts] = plan.contexts([[0] * generation.max_tokens for generation in plan.generations])
        contexts = {}
        for prompt in prompts:
            rows = torch.zeros(layers, len(prompt), *row, device=device, dtype=dtype)
            contexts[prompt] = Context(runs=(rows,) if len(prompt) else (), rope=0)
        canvases.append(painter.start(plan.settings, [contexts[prompt] for prompt in prompts], plan.size, 0))
        painter.step([canvas for canvas in canvases if canvas.step < canvas.steps])
    painter.decode(canvases[0].latent).cpu()
    torch.cuda.empty_cache()  # later decodes have a stream of their own, which could not use that memory
