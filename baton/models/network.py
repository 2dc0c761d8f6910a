"""A network that a second stage runs: plain torch, built from a checkpoint's sizes and loaded strictly."""

from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import nn

from baton.models.checkpoint import Checkpoint
from baton.models.weights import WeightTable


class Network(nn.Module, ABC):
    @classmethod
    @abstractmethod
    def build(cls, checkpoint: Checkpoint) -> Self:
        """The network at the checkpoint's sizes, without its weights."""

    @abstractmethod
    def weight_table(self) -> WeightTable: ...

    def prepare(self) -> None:
        """Called once after loading, for whatever is worked out from the weights."""

    @classmethod
    def outline(cls, checkpoint: Checkpoint) -> Self:
        with torch.device("meta"):
            return cls.build(checkpoint)

    @classmethod
    def load(cls, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Self:
        network = cls.outline(checkpoint)
        network.allocate(device, dtype).weight_table().load(checkpoint)
        network.prepare()
        return network

    def allocate(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Gives a network that was built on the meta device its memory, unfilled."""
        return self.to(dtype).to_empty(device=device).requires_grad_(False).eval()
