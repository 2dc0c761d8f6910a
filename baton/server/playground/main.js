// The tabs, and the polling that keeps the models and the stages up to date.
import { call } from "./api.js";
import { find, setOptions } from "./dom.js";
import { showStages, showTrouble } from "./stages.js";
import "./chat.js";
import "./images.js";
import "./speech.js";

const tabs = new Map([...document.querySelectorAll("[role=tab]")].map((tab) => [tab.getAttribute("aria-controls"), tab]));

function showTab() {
  const chosen = tabs.has(location.hash.slice(1)) ? location.hash.slice(1) : "chat";
  for (const [task, tab] of tabs) {
    tab.setAttribute("aria-selected", task === chosen);
    find(`#${task}`).hidden = task !== chosen;
  }
  scrollTo(0, 0);
}

function showModels(models) {
  for (const task of tabs.keys()) {
    const form = find(`#${task}`), able = models.filter((model) => model.tasks.includes(task));
    setOptions(form.elements.model, able.map((model) => model.id));
    Object.assign(find(".primary", form), { disabled: !able.length, title: able.length ? "" : `No model here can ${task}` });
  }
}

async function poll() {
  try {
    if (!document.hidden) {
      const [models, status] = await Promise.all(["v1/models", "status"].map(async (path) => (await call(path)).json()));
      showModels(models.data);
      showStages(status.replicas);
    }
  } catch (error) {
    showTrouble(find("#key").hidden ? `The server does not answer: ${error.message}` : "Enter the server's API key above.");
  }
  setTimeout(poll, find(".busy") ? 250 : 1000);
}

for (const [task, tab] of tabs) tab.addEventListener("click", () => (location.hash = task));
find("#key").addEventListener("submit", (event) => event.preventDefault());
addEventListener("hashchange", showTab);
showTab();
poll();
