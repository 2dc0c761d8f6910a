"""What a speech says, and when."""

from dataclasses import dataclass, field
from itertools import groupby

from baton.models.speech import Caption


@dataclass
class Script:
    samples_a_second: float  # of the model's, for a listener at the request's speed
    text: str = ""
    captions: list[Caption] = field(default_factory=list)

    def times_of(self, caption: Caption) -> tuple[float, float]:
        """The seconds at which a caption begins and ends."""
        return caption.start_sample / self.samples_a_second, caption.end_sample / self.samples_a_second

    def heard_by(self, seconds: float) -> str:
        """The text up to the last whole word that has been heard by then. A caption's words count as evenly paced."""
        end = 0
        for (first, last), stretches in groupby(self.captions, lambda caption: caption[:2]):
            times = [time for caption in stretches for time in self.times_of(caption)]
            if seconds < times[-1]:
                reached = first + int((last - first) * max(0, seconds - times[0]) / (times[-1] - times[0] or 1))
                return self.text[: max(end, self.text.rfind(" ", first, reached + 1))].rstrip()
            end = last
        return self.text[:end].rstrip()
