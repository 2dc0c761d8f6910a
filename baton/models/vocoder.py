"""What the acoustic stage asks of a family's network."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from baton.models.nn.network import Network


@dataclass(eq=False)
class Stream:
    """One utterance being decoded. All of its state lives here, none on the vocoder."""

    frames: int = 0  # how many are done
    memory: Tensor | None = None


class Vocoder(Network):
    def warm_up(self) -> None:
        """Runs once before the replica reports ready, so that no request pays for a library's first call."""

    @abstractmethod
    def decode(self, streams: Sequence[Stream], chunks: Sequence[Tensor]) -> list[Tensor]:
        """Decodes each stream's next chunk of codes [frames, codes] to samples on the host, all in one pass.

        However an utterance is cut into chunks, the samples are those of decoding it whole.
        """
