"""A video loader that gives vLLM the frames that the authors choose. vLLM's own spread 32 over any length."""

from typing import Any

import numpy as np
from vllm.multimodal.video import VIDEO_LOADER_REGISTRY, VideoLoader

from baton.models.ar.video import LARGEST_FRAME, Video
from baton.models.minicpm.family import VIDEO_LOADER
from baton.models.minicpm.frames import sample_times


@VIDEO_LOADER_REGISTRY.register(VIDEO_LOADER)
class AuthorsLoader(VideoLoader):
    @classmethod
    def load_bytes(cls, data: bytes, frame_pixels: int = LARGEST_FRAME, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        video = Video(data)
        indices = [video.index_at(time) for time in sample_times(video.seconds)]
        frames = video.frames(indices, frame_pixels)
        metadata = {
            "total_num_frames": len(video),
            "fps": len(video) / video.seconds,
            "duration": video.seconds,
            "video_backend": VIDEO_LOADER,
            "frames_indices": indices,
            "do_sample_frames": False,
        }
        return frames, metadata
