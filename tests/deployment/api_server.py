"""As much of Kubernetes' API as Helm needs to look up a Secret, and the chart's job to resize a cluster."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KINDS = {
    "v1": ["Secret", "ConfigMap", "Service"],
    "apps/v1": ["Deployment"],
}


def answers(secret):
    """By path."""
    apps = {"groupVersion": "apps/v1", "version": "v1"}
    found = {
        "/version": {"major": "1", "minor": "33", "gitVersion": "v1.33.0"},
        "/api": {"kind": "APIVersions", "versions": ["v1"]},
        "/apis": {"kind": "APIGroupList", "groups": [{"name": "apps", "versions": [apps], "preferredVersion": apps}]},
        f"/api/v1/namespaces/default/secrets/{secret['metadata']['name']}": secret,
    }
    for group, kinds in KINDS.items():
        resources = [{"name": f"{kind.lower()}s", "kind": kind, "namespaced": True, "verbs": ["get"]} for kind in kinds]
        path = "/api/v1" if group == "v1" else f"/apis/{group}"
        found[path] = {"kind": "APIResourceList", "groupVersion": group, "resources": resources}
    return found


def holding(secret):
    """Yields the address of a cluster that has this Secret, and nothing else."""
    return answering(answers(secret), {})


@contextmanager
def answering(known, patches):
    """Yields the address of a server that gives `known` answers by path, and puts each patch into `patches`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(known.get(self.path.partition("?")[0]))

        def do_PATCH(self):
            patches[self.path] = json.loads(self.rfile.read(int(self.headers["content-length"])))
            self.answer({"kind": "RayCluster"})

        def answer(self, body):
            self.send_response(200 if body else 404)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body or {}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
