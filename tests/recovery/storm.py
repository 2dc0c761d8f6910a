"""Mixed reference cases from many clients, while replicas and Serve's controller are struck and clients leave."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from tests.support.cases import cases_of, data_url
from tests.support.servers import controller_of, engine_of, is_gone, leaving

CLIENTS = 6


class Storm:
    def __init__(self, server, families, seed=0):
        self.outcomes, self.noticed = Counter(), []
        self._server, self._random = server, random.Random(seed)
        self._client = server.client.with_options(timeout=590)
        self._cases = [
            (model, case) for model, family in families.items() for case in cases_of(family) if str(case) != "clone"
        ]

    def run(self, requests, blows, controller_kills=0):
        """Each blow falls in the midst of its share of the requests. It spares a stage's last working replica."""
        plans = [
            (*self._random.choice(self._cases), self._random.random(), self._random.random()) for _ in range(requests)
        ]
        with ThreadPoolExecutor(CLIENTS) as pool:
            for index in range(blows):
                self._server.wait_until(lambda: len(self._missing()) < 2 and self._targets(), seconds=600)
                share = [pool.submit(self._send, *plan) for plan in plans[index::blows]]
                share[len(share) // 4].result()
                if controller_kills and index % (blows // controller_kills) == 0:
                    controller_of(self._server).kill()
                self._strike()
                self.outcomes.update(answer.result() for answer in share)
        self._server.wait_until(self._server.is_idle, seconds=600)
        assert self.outcomes["right"] > 0.8 * requests, self.outcomes
        return self

    def _missing(self):
        return [(row["model"], row["stage"]) for row in self._server.replicas() if row["state"] != "ready"]

    def _targets(self):
        rows = self._server.replicas()
        weak = {(row["model"], row["stage"]) for row in rows if row["state"] != "ready"}
        return [row for row in rows if (row["model"], row["stage"]) not in weak]

    def _strike(self):
        targets = self._targets()
        row = self._random.choice([row for row in targets if row["running"]] or targets)
        actor = victim = psutil.Process(row["pid"])
        if row["stage"] == "ar" and self._random.random() < 0.5:
            victim = engine_of(actor)
        blow, began = self._random.choice(["kill", "suspend"]), time.monotonic()
        getattr(victim, blow)()
        while not (is_gone(victim) and is_gone(actor)):
            assert time.monotonic() < began + 120
            time.sleep(0.1)
        self.noticed.append(
            (blow, "actor" if victim is actor else "engine", row["stage"], round(time.monotonic() - began, 1))
        )

    def _send(self, model, case, way, moment):
        if way < 0.1:
            content = case.content
            files = [data_url(case.file(name)) for name in content.get("files", {}).get("image", ())]
            with leaving(self._server, content["route"], content["body"] | {"model": model, "images": files}):
                time.sleep(moment / 2)
            return "left"
        case.check(self._client, model, stream=way < 0.55)
        return "right"


def memory(server):
    """Megabytes, by the kind of process."""
    sizes, root = Counter(), psutil.Process(server.process.process.pid)
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            sizes["gateway" if process == root else process.name()] += process.memory_full_info().uss >> 20
    return sizes
