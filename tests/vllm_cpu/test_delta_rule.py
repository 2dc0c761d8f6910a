import pytest
import torch
from torch.nn.functional import normalize

from baton.vllm_cpu.delta_rule import scan, step


@pytest.mark.parametrize("tokens", [1, 63, 64, 65, 200])
@pytest.mark.parametrize("forgetting", [0.01, 50])
def test_chunks_and_steps_follow_the_definition(tokens, forgetting):
    torch.manual_seed(0)
    queries, keys = normalize(torch.randn(2, tokens, 3, 8), dim=-1)
    parts = (queries, keys, torch.randn(tokens, 3, 5), -forgetting * torch.rand(tokens, 3), torch.rand(tokens, 3))
    start = torch.randn(3, 5, 8)

    state, expected = start.double(), []
    for query, key, value, decay, strength in zip(*(part.double() for part in parts), strict=True):
        state = decay.exp()[:, None, None] * state
        state = state + torch.einsum("h,hv,hk->hvk", strength, value - torch.einsum("hvk,hk->hv", state, key), key)
        expected.append(torch.einsum("hvk,hk->hv", state, query))

    scanned, stepped = start.clone(), start.clone()
    steps = torch.cat([step(*(part[token, None] for part in parts), stepped[None]) for token in range(tokens)])
    for outputs, final in ((scan(*parts, scanned), scanned), (steps, stepped)):
        torch.testing.assert_close(outputs, torch.stack(expected).float(), atol=1e-4, rtol=0)
        torch.testing.assert_close(final, state.float(), atol=1e-4, rtol=0)
