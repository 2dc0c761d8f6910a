"""As much of the model hub as a download needs, for nodes that have no way out."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from urllib.parse import urlsplit

COMMIT = "c0ffee" + "0" * 34


@contextmanager
def hub(address, repositories, fails=lambda method, path, headers: False):
    """Yields its URL. It answers 502 to the requests for which `fails` holds."""

    def files(name):
        folder = repositories[name]
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    def digest(content):
        return hashlib.sha1(content).hexdigest()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status = urlsplit(self.path).path, 200
            if fails(self.command, path, self.headers):
                return self.send_error(502)
            if found := re.fullmatch(r"/api/models/([^/]+/[^/]+)(/tree)?.*", path):
                tree = [
                    {"type": "file", "path": name, "size": len(content), "oid": digest(content)}
                    for name, content in files(found[1]).items()
                ]
                about = {"id": found[1], "sha": COMMIT, "siblings": [{"rfilename": one["path"]} for one in tree]}
                content = json.dumps(tree if found[2] else about).encode()
            elif found := re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path):
                content = files(found[1])[found[2]]
            else:
                return self.send_error(404)
            tag = digest(content)
            if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", "")):
                status, content = 206, content[int(part[1]) : int(part[2]) + 1]
            self.send_response(status)
            for name, value in {"content-length": len(content), "etag": f'"{tag}"', "x-repo-commit": COMMIT}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingTCPServer((address, 0), Handler) as server:  # the one for HTTP would look up its own name
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{address}:{server.server_address[1]}"
        finally:
            server.shutdown()
