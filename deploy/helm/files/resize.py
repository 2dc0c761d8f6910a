"""Gives the running clusters of a RayService the pod counts of its worker groups."""

import json
import ssl
import sys
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

server, account, service, counts = sys.argv[1], Path(sys.argv[2]), sys.argv[3], json.loads(sys.argv[4])
clusters = f"{server}/apis/ray.io/v1/namespaces/{(account / 'namespace').read_text()}/rayclusters"


def call(method: str, url: str, body: Any = None) -> Any:
    headers = {
        "authorization": f"Bearer {(account / 'token').read_text()}",
        "content-type": "application/json-patch+json",
    }
    request = Request(url, body and json.dumps(body).encode(), headers, method=method)
    with urlopen(request, timeout=30, context=ssl.create_default_context(cafile=account / "ca.crt")) as answer:
        return json.load(answer)


for cluster in call("GET", f"{clusters}?labelSelector=ray.io/originated-from-cr-name%3D{service}")["items"]:
    changes = []
    for index, group in enumerate(cluster["spec"]["workerGroupSpecs"]):
        if wanted := counts.get(group["groupName"]):
            within = min(max(group["replicas"], wanted["minReplicas"]), wanted["maxReplicas"])
            for key, value in (wanted | {"replicas": within}).items():
                if group[key] != value:
                    changes.append({"op": "replace", "path": f"/spec/workerGroupSpecs/{index}/{key}", "value": value})
    if changes:
        call("PATCH", f"{clusters}/{cluster['metadata']['name']}", changes)
