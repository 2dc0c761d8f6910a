"""The playground, and at `/docs` the API's reference in Swagger UI. Both come from this server's own files."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse, RedirectResponse

FOLDER = Path(__file__).parents[1] / "playground"
SWAGGER = Path(str(files("fastapi_offline") / "static"))
PLAYGROUND = {"/": FOLDER / "index.html", **{f"/static/{file.name}": file for file in FOLDER.glob("*.*")}}
REFERENCE = {
    "/docs": FOLDER / "reference/index.html",
    "/docs/start.js": FOLDER / "reference/start.js",
    **{f"/docs/{name}": SWAGGER / name for name in ("swagger-ui-bundle.js", "swagger-ui.css")},
}
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
PLAYGROUND_POLICY = "default-src 'self'; img-src 'self' data: blob:; media-src blob:"
REFERENCE_POLICY = "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'"

router = APIRouter(include_in_schema=False)


async def send_file(request: Request) -> FileResponse:
    path = request.scope["route"].path
    file, policy = (PLAYGROUND[path], PLAYGROUND_POLICY) if path in PLAYGROUND else (REFERENCE[path], REFERENCE_POLICY)
    headers = {"cache-control": "no-cache", "content-security-policy": policy}
    return FileResponse(file, headers=headers, media_type=TYPES.get(file.suffix))


@router.get("/docs/")
async def drop_the_slash() -> RedirectResponse:
    """The page's links are relative to `/docs`."""
    return RedirectResponse("../docs")


for path in PLAYGROUND | REFERENCE:
    router.add_api_route(path, send_file, methods=["GET", "HEAD"])
