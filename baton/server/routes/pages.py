"""The playground's static files."""

from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse

FOLDER = Path(__file__).parents[1] / "playground"
PAGES = {"/": FOLDER / "index.html", **{f"/static/{file.name}": file for file in FOLDER.iterdir()}}
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    "cache-control": "no-cache",
    "content-security-policy": "default-src 'self'; img-src 'self' data: blob:; media-src blob:",
}

router = APIRouter(include_in_schema=False)


async def send_page(request: Request) -> FileResponse:
    file = PAGES[request.scope["route"].path]
    return FileResponse(file, headers=HEADERS, media_type=TYPES.get(file.suffix))


for path in PAGES:
    router.add_api_route(path, send_page, methods=["GET", "HEAD"])
