"""Trains BAGEL's transformer by flow matching, on the layers that the diffusion stage runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from baton.models.bagel.denoiser import Denoiser, Layer, rope_cos_sin
from baton.models.bagel.latents import LatentEmbedder
from baton.models.bagel.names import MODEL
from baton.models.bagel.resize import fitted_size
from baton.models.bagel.sizes import Sizes
from baton.models.nn.layers import to_patches
from recipes.shapes import lessons
from recipes.shapes.progress import Muon, Progress
from recipes.shapes.scenes import Scene, render, to_latent

DRAWINGS, EDITS = 16, 10  # in each step
POSITIONS = 64  # the last is that of padding, which nothing attends to


@dataclass(frozen=True)
class Example:
    context: Sequence[str | Scene]
    answer: Scene
    begun: Scene | None = None  # what the noisy canvas shows, if that is not the answer


class Student(nn.Module):
    """A context and its canvas in one pass. All the tokens of an image share a position, so BAGEL's attention is
    simply: a token sees those whose position is not greater."""

    def __init__(self, sizes: Sizes, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.sizes, self.tokenizer, transformer = sizes, tokenizer, sizes.transformer
        self.tokens = nn.Embedding(transformer.vocabulary, transformer.width)
        self.embedder = LatentEmbedder(sizes.latent, transformer.width)
        self.denoiser = Denoiser(transformer, sizes.latent.values)
        self.layers = [layer for layer in self.denoiser.layers if isinstance(layer, Layer)]
        self.turns = torch.stack([rope_cos_sin(position, transformer) for position in range(POSITIONS)])
        self._initialise()

    @torch.no_grad()
    def _initialise(self) -> None:
        """The first layer starts out copying each cell of an input image, which is slow to learn from nothing.

        A token's channels begin as its 64 values, one head's worth of position, and room for that copy.
        """
        side, transformer = self.sizes.latent.side, self.sizes.transformer
        width, head, values = transformer.width, transformer.head_size, self.sizes.latent.values
        cells = torch.cartesian_prod(torch.arange(side), torch.arange(side)).float()
        waves = cells @ (torch.randn(2, head) * torch.linspace(0.3, 2, head)) + 6.3 * torch.rand(head)
        self.embedder.positions.weight.normal_(std=0.15)[:, values : values + head] = 2 * waves.cos()
        self.tokens.weight.normal_(std=0.7)
        nn.init.eye_(self.embedder.project.weight)
        nn.init.eye_(self.denoiser.head.weight)
        for expert in (expert for layer in self.layers for expert in (layer.und, layer.gen)):
            expert.out.weight.mul_(0.3)
            expert.mlp.down.weight.mul_(0.3)
        first = self.layers[0].gen
        is_slow = torch.arange(head) % (head // 2) >= 5  # rope hardly turns these channels
        queries, keys, carried = first.qkv.weight.view(3, width, width)[:, :values].zero_()
        for matrix in (queries, keys):
            matrix[:, values : values + head] = 2 * torch.diag(is_slow).repeat(values // head, 1)
        carried[:, :values] = first.out.weight[-values:, :values] = 1.4 * torch.eye(values)
        first.q_norm.weight.fill_(1.6)
        first.k_norm.weight.fill_(1.6)

    def loss(self, examples: Sequence[Example], rows: int, columns: int, is_exact: bool) -> Tensor:
        """Either all the examples have an input image, or none has."""
        clean = self._latents([example.answer for example in examples], rows, columns)
        uniform = (torch.randperm(len(examples)) + torch.rand(len(examples))) / len(examples)
        times = (6 * uniform / (1 + 5 * uniform)).clamp(min=0.01)  # the prompt matters while there is much noise
        begun = [
            one.begun if one.begun and time > 0.5 else one.answer for one, time in zip(examples, times, strict=True)
        ]
        noisy = torch.lerp(self._latents(begun, rows, columns), torch.randn_like(clean), times[:, None, None, None])
        latents = self._embed(noisy, times)
        if sources := [part for example in examples for part in example.context if isinstance(part, Scene)]:
            seen = self._latents(sources, rows, columns)
            seen += 0.05 * torch.rand(len(seen), 1, 1, 1) * torch.randn_like(seen)
            latents = torch.cat([self._embed(seen, 0 * times), latents], 1)
        ids, positions, image_positions = zip(
            *(self._pack_weight(one.context, rows, columns) for one in examples), strict=True
        )
        words = self.tokens(pad_sequence(list(ids), True))
        latent_positions = torch.stack(image_positions).repeat_interleave(rows * columns, 1)
        word_positions = pad_sequence(list(positions), True, POSITIONS - 1)
        velocity = self._run(words, word_positions, latents, latent_positions, rows * columns)
        errors = (velocity.view_as(clean) - (noisy - clean) / times[:, None, None, None]).square().mean(-1)
        if not is_exact:
            return errors.mean()
        # Outlines count most, and the root keeps the few examples that leave much to chance from drowning the rest.
        has_outline = clean.unflatten(-1, (4, 4, 4)).std((-3, -1)).amax(-1) > 0.02
        return ((errors * (1 + 6 * has_outline)).mean((1, 2)) * (times.square() + 0.05)).sqrt().mean()

    def _latents(self, scenes: Sequence[Scene], rows: int, columns: int) -> Tensor:
        stride, patch = self.sizes.latent.stride, self.sizes.latent.patch
        return torch.stack(
            [to_patches(one, patch) for one in to_latent(render(scenes, rows * stride, columns * stride))]
        )

    def _embed(self, latents: Tensor, times: Tensor) -> Tensor:
        return torch.vmap(self.embedder)(latents, self.embedder.embed_times(times))

    def _pack_weight(self, context: Sequence[str | Scene], rows: int, columns: int) -> tuple[Tensor, Tensor, Tensor]:
        """The ids and positions of the understanding expert's tokens, and the position of each run of latents."""
        bos, eos, start, end, blank = (
            self.tokenizer.token_to_id(f"<|{name}|>")
            for name in ("im_start", "im_end", "vision_start", "vision_end", "vision_pad")
        )
        vit, stride = self.sizes.vit, self.sizes.latent.stride
        across, down = fitted_size(columns * stride, rows * stride, vit.patch * vit.side, 0, vit.patch)
        ids, positions, images, position = [], list[int](), [], 0
        for part in context:
            if isinstance(part, str):
                new = [bos, *self.tokenizer.encode(part).ids, eos]
                positions += range(position, position := position + len(new))
            else:
                new = [start, end, start, *[blank] * (across * down // vit.patch**2), end]
                images.append(position)
                positions += [position] * 2 + [position + 1] * (len(new) - 2)
                position += 2
            ids += new
        return (
            torch.tensor([*ids, start, end]),
            torch.tensor([*positions, position, position]),
            torch.tensor([*images, position]),
        )

    def _run(
        self, words: Tensor, word_positions: Tensor, latents: Tensor, latent_positions: Tensor, kept: int
    ) -> Tensor:
        """The velocities of the last `kept` latents of each example."""
        batch, count = word_positions.shape
        positions = torch.cat([word_positions, latent_positions], 1)
        mask = (positions[:, :, None] >= positions[:, None, :])[:, None]
        turns = [self.turns[part.flatten()] for part in (word_positions, latent_positions)]
        words, latents = words.flatten(0, 1), latents.flatten(0, 1)
        for layer in self.layers:
            pair = (layer.und.project(words, turns[0]), layer.gen.project(latents, turns[1]))
            heads = torch.cat([one.unflatten(0, (batch, -1)) for one in pair], 1).transpose(1, 2)
            queries, keys, values = heads.split(layer.gen.head_counts, 1)
            if layer.is_last:
                queries, mask, count = queries[:, :, -kept:], mask[:, :, -kept:], 0
                latents = latents.unflatten(0, (batch, -1))[:, -kept:].flatten(0, 1)
            attended = scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).flatten(2)
            latents = layer.gen.finish(latents, attended[:, count:].flatten(0, 1))
            if not layer.is_last:
                words = layer.und.finish(words, attended[:, :count].flatten(0, 1))
        return self.denoiser.head(self.denoiser.norm(latents))

    def tensors(self) -> dict[str, Tensor]:
        slots = self.embedder.slots() | self.denoiser.slots()
        named = {name: slot.target for name, slot in slots.items() if slot.target is not None}
        return named | {f"{MODEL}.embed_tokens.weight": self.tokens.weight.detach()}


def train(student: Student, steps: int, is_exact: bool) -> None:
    """The second, exact course leaves nothing to chance and shows near misses, so that words decide the outline."""
    random, rate = Random(is_exact), 0.4 if is_exact else 1
    matrices = [matrix for matrix in student.denoiser.layers.parameters() if matrix.ndim == 2]
    others = [other for other in student.parameters() if all(other is not matrix for matrix in matrices)]
    optimisers = [Muon(matrices, 0.012 * rate), torch.optim.Adam(others, 3e-3 * rate, (0.9, 0.98))]
    progress, side = Progress("transformer", steps, optimisers), student.sizes.latent.side
    for step in range(steps):
        drawings = student.loss([_drawing(random, is_exact) for _ in range(DRAWINGS)], *_grid(random, side), is_exact)
        layout = random.choices(["image, text", "text, image", "text, image, text"], [7, 1, 2])[0]
        edits = student.loss([_edit(random, layout, is_exact) for _ in range(EDITS)], *_grid(random, side), is_exact)
        progress.learn(step, drawings + edits)


def _grid(random: Random, side: int) -> tuple[int, int]:
    if random.random() < 0.88:
        return side, side
    other = random.randrange(side // 2, side)
    return random.choice([(side, other), (side, other), (other, side), (other, side), (other, other)])


def _is_for_guidance(random: Random, is_exact: bool) -> bool:
    """Guidance needs the model to draw without its instruction, and without its image."""
    return random.random() < (0.03 if is_exact else 0.1)


def _example(context: Sequence[str | Scene], answer: Scene, random: Random, is_exact: bool) -> Example:
    return Example(context, answer, lessons.near_miss(answer, random) if is_exact and random.random() < 0.7 else None)


def _drawing(random: Random, is_exact: bool) -> Example:
    if _is_for_guidance(random, is_exact):
        edit = lessons.edit(random, is_exact)
        return Example([edit.instruction], edit.after)
    wish = lessons.wish(random)
    scene = lessons.scene_of(wish, random, is_exact)
    if _is_for_guidance(random, is_exact):
        return Example([], scene)
    return _example([lessons.prompt_of(wish, random)], scene, random, is_exact)


def _edit(random: Random, layout: str, is_exact: bool) -> Example:
    edit = lessons.edit(random, is_exact)
    if layout == "text, image":
        return _example([edit.instruction, edit.before], edit.after, random, is_exact)
    earlier = [edit.caption] * (layout == "text, image, text")
    if _is_for_guidance(random, is_exact):
        return Example([*earlier, edit.before], edit.after)
    return _example([*earlier, edit.before, edit.instruction], edit.after, random, is_exact)
