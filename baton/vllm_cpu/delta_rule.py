"""The gated delta rule, in float32. With a state S of [value, key], each token does

    S = decay * S;  S += strength * (value - S key) key^T;  output = S query

Decays come as their logarithms.
"""

import torch
from torch import Tensor

CHUNK = 64


def step(queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, strengths: Tensor, states: Tensor) -> Tensor:
    """Applies the rule to one token of each request, [requests, heads, ...]. Updates `states`."""
    states *= decays.exp()[..., None, None]
    updates = strengths[..., None] * (values - (states @ keys[..., None])[..., 0])
    states.addcmul_(updates[..., :, None], keys[..., None, :])
    return (states @ queries[..., None])[..., 0]


def scan(queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, strengths: Tensor, state: Tensor) -> Tensor:
    """Applies the rule to one request's tokens, [tokens, heads, ...]. Updates `state`.

    Within a chunk, each token's update depends on the earlier ones linearly, so one triangular solve finds them all.
    """
    outputs = []
    chunks = (part.transpose(0, 1).split(CHUNK, 1) for part in (queries, keys, values, decays, strengths))
    for query, key, value, decay, strength in zip(*chunks, strict=True):
        total, strength = decay.cumsum(1)[..., None], strength[..., None]
        since_start = total.exp()
        between = (total - total.mT).tril().exp().tril()  # [heads, later token, earlier token]
        updates = torch.linalg.solve_triangular(
            strength * between * (key @ key.mT),
            strength * (value - since_start * (key @ state.mT)),
            upper=False,
            unitriangular=True,
        )
        outputs.append(since_start * (query @ state.mT) + (between * (query @ key.mT)) @ updates)
        state.mul_(since_start[:, -1:]).baddbmm_(updates.mT, between[:, -1, :, None] * key)
    return torch.cat(outputs, 1).transpose(0, 1)
