// The live picture of each model's stages: a dot for each replica, and the load.
import { element, find } from "./dom.js";

function stage(replicas) {
  const sum = (name) => replicas.reduce((total, replica) => total + replica[name], 0);
  const dots = replicas.map((replica) =>
    element("i", { className: `dot ${replica.running ? "working" : replica.state}`, title: `${replica.state}, pid ${replica.pid}` }),
  );
  const isUp = replicas.some((replica) => replica.state === "ready");
  const load = isUp ? `${sum("running")} running, ${sum("queued")} queued` : replicas[0].state;
  const title = element("div", {}, element("span", {}, replicas[0].stage), ...dots);
  return element("div", { className: `stage ${sum("running") ? "working" : ""}` }, title, element("small", {}, load));
}

function groups(replicas, key) {
  const values = new Set(replicas.map((replica) => replica[key]));
  return [...values].map((value) => replicas.filter((replica) => replica[key] === value));
}

let shown = "";

export function showStages(replicas) {
  const rows = groups(replicas, "model").map((own) => {
    const flow = groups(own, "stage").flatMap((some) => ["→", stage(some)]).slice(1);
    return element("div", { className: "model" }, element("b", {}, own[0].model), element("div", { className: "flow" }, ...flow));
  });
  const now = rows.map((row) => row.outerHTML).join("");
  if (now !== shown) find("#stages").replaceChildren(...rows);
  shown = now;
}

export function showTrouble(message) {
  shown = "";
  find("#stages").replaceChildren(element("p", { className: "error" }, message));
}
