"""The part of a training loop that both networks share."""

import time
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

WARM_UP, REPORTS = 60, 20


class Progress:
    def __init__(self, name: str, steps: int, optimisers: Sequence[Optimizer]) -> None:
        self._name, self._steps, self._optimisers = name, steps, optimisers
        self._schedules = [LambdaLR(optimiser, self._rate) for optimiser in optimisers]
        self._began, self._losses = time.monotonic(), list[float]()

    def learn(self, step: int, loss: Tensor) -> None:
        loss.backward()
        for optimiser, schedule in zip(self._optimisers, self._schedules, strict=True):
            torch.nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], 1)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
        self._losses.append(loss.item())
        if (step + 1) % max(1, self._steps // REPORTS) == 0:
            mean, seconds = sum(self._losses) / len(self._losses), time.monotonic() - self._began
            print(f"{self._name}: step {step + 1} of {self._steps}, loss {mean:.4f}, {seconds:.0f} s", flush=True)
            self._losses.clear()

    def _rate(self, step: int) -> float:
        return min((step + 1) / WARM_UP, 1, 1.5 * (1 - step / self._steps))


class Muon(Optimizer):
    """Steps along the orthogonalised momentum. torch's own works in bfloat16, which many CPUs are slow at."""

    def __init__(self, matrices: Iterable[Tensor], lr: float) -> None:
        super().__init__(matrices, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        for matrix in (matrix for matrix in group["params"] if matrix.grad is not None):
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix)).lerp_(matrix.grad, 0.07)
            is_tall = len(matrix) > matrix.shape[1]
            update = matrix.grad.lerp(momentum, 0.93)
            update = (update.T if is_tall else update) / (update.norm() + 1e-12)
            for _ in range(4):
                gram = update @ update.T
                update = torch.addmm(
                    update, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), update, beta=3.4445
                )
            matrix.mul_(1 - 0.03 * group["lr"])
            matrix.sub_(
                update.T if is_tall else update, alpha=group["lr"] * max(1, len(matrix) / matrix.shape[1]) ** 0.5
            )
