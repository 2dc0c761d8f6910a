"""Fields that carry input which a route would not read. They are refused: the answer would be to something else."""

from collections.abc import Mapping

from baton.errors import BadRequest
from baton.server.schemas import Fields

PICTURES = ("image", "images", "image_url", "url", "reference_image")
MASKS = ("mask", "mask_image")
NOT_DRAWN = "is not supported, and the image would not be what you asked for"

IN_ANY_DRAWING = dict.fromkeys(("markup", "lora"), NOT_DRAWN)
WITHOUT_INPAINTING = dict.fromkeys((*MASKS, "strength"), NOT_DRAWN)
IN_GENERATIONS = dict.fromkeys(PICTURES, "is not read by this route; send pictures to /v1/images/edits")
IN_EDITS = dict.fromkeys(("image_url", "reference_image"), "is not read; send every picture in `images`")
IN_CHATS = {
    **dict.fromkeys(PICTURES, "is not read; send pictures as image_url parts of a message"),
    **dict.fromkeys(("functions", "function_call"), "is not supported; use tools and tool_choice"),
}
IN_COMPLETIONS = dict.fromkeys(PICTURES, "is not read by this route; send pictures to /v1/chat/completions")
IN_TRANSCRIPTIONS = {
    "images": "is not read; send the recording as `file`",
    "include": "is not supported; response_format verbose_json has each segment's avg_logprob",
    **dict.fromkeys(
        ("known_speaker_names", "known_speaker_references"), "is not supported: speakers are not told apart"
    ),
}
IN_RESPONSES = {
    **dict.fromkeys(
        ("previous_response_id", "conversation"),
        "is not supported, since this server stores no responses. Send the whole history in `input`",
    ),
    "prompt": "is not supported, since this server stores no prompts. Send `instructions`",
    **dict.fromkeys(("messages", *PICTURES), "is not read; send all that the model is to read in `input`"),
}
IN_SPEECH = {
    "ref_text": "is not read: a voice is cloned from ref_audio alone",
    "speaker_embedding": "is not supported; name a voice, or send ref_audio",
    "task_type": "is not supported; name a voice, or send ref_audio",
}


def refuse_unread(fields: Fields, reasons: Mapping[str, str], files: tuple[str, ...] = ("images", *MASKS)) -> None:
    """Raises for a field among `reasons` that is not empty, and for a file whose name is not among `files`."""
    for name, value in fields.items():
        if name in reasons and value not in ("", [], {}):
            raise BadRequest(f"{name} {reasons[name]}", name)
        values = value if isinstance(value, list) else [value]
        if name not in files and any(isinstance(one, bytes) and one for one in values):
            advice = "an edit's pictures are called `image`, and a recording `file`"
            raise BadRequest(f"{name}: no file of this name is read; {advice}", name)
