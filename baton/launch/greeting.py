"""A command to try for each thing that a model can do."""

import json
import shlex
from collections.abc import Iterator

from baton.server.pipelines.catalog import TASKS, Catalog

SAVE_IMAGE = """| grep -o '"b64_json":"[^"]*' | cut -d'"' -f4 | base64 -d >"""
PICTURE = "@PICTURE@"
SENTENCE = "The morning is bright, and the birds are singing in the garden."


def commands(catalog: Catalog, name: str, url: str, has_key: bool) -> Iterator[str]:
    """Yields a heading and a curl command for each task that this model is the first to offer."""
    curl = 'curl -s -H "Authorization: Bearer $BATON_API_KEY"' if has_key else "curl -s"

    def post(route: str, **fields: object) -> str:
        body = shlex.quote(json.dumps({"model": name, **fields}))
        return f"{curl} {url}/v1/{route} -H 'Content-Type: application/json' -d {body}"

    def chat(content: object) -> str:
        return post("chat/completions", messages=[{"role": "user", "content": content}], max_tokens=64, temperature=0)

    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PICTURE}"}}
    look = chat([picture, {"type": "text", "text": "What is in this picture?"}])
    form = f"-F {shlex.quote(f'model={name}')} -F image=@drawn.png -F 'prompt=make it green'"
    lines = {
        "chat": chat("What is the capital of France?"),
        "look": look.replace(PICTURE, """'"$(base64 -w0 drawn.png)"'"""),
        "draw": f"{post('images/generations', prompt='a red circle')} {SAVE_IMAGE} drawn.png",
        "edit": f"{curl} {url}/v1/images/edits {form} {SAVE_IMAGE} edited.png",
        "speak": f"{post('audio/speech', input=SENTENCE, voice='alloy')} -o speech.mp3",
        "transcribe": f"{curl} {url}/v1/audio/transcriptions -F {shlex.quote(f'model={name}')} -F file=@speech.mp3",
        "embed": post("embeddings", input=SENTENCE),
    }
    for key, task in TASKS.items():
        if next((model.name for model in catalog.models if task.is_possible(model)), None) == name:
            yield from (f"  # {key}", f"  {lines[key]}")
