"""`/docs`: the API's reference, as Swagger UI from this server's own files."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse

SWAGGER = Path(str(files("fastapi_offline") / "static"))
OWN = Path(__file__).parent / "swagger"
FILES = {
    "/docs": OWN / "index.html",
    "/docs/start.js": OWN / "start.js",
    **{f"/docs/{name}": SWAGGER / name for name in ("swagger-ui-bundle.js", "swagger-ui.css")},
}
HEADERS = {"content-security-policy": "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'"}

router = APIRouter(include_in_schema=False)


async def send_file(request: Request) -> FileResponse:
    return FileResponse(FILES[request.scope["route"].path], headers=HEADERS)


for path in FILES:
    router.add_api_route(path, send_file, methods=["GET", "HEAD"])
