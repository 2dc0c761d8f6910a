// The tabs, and the polling that keeps the models and the stages up to date.
import { get } from "./api.js";
import { hasConversation } from "./chat.js";
import { find, setOptions } from "./dom.js";
import { showReport } from "./report.js";
import { showVoices } from "./speech.js";
import { showStages, showTrouble } from "./stages.js";
import "./dictation.js";
import "./images.js";
import "./talk.js";

const tabs = new Map([...document.querySelectorAll("[role=tab]")].map((tab) => [tab.getAttribute("aria-controls"), tab]));

function showTab() {
  const chosen = tabs.has(location.hash.slice(1)) ? location.hash.slice(1) : "chat";
  for (const [task, tab] of tabs) {
    tab.setAttribute("aria-selected", task === chosen);
    tab.tabIndex = task === chosen ? 0 : -1;
    find(`#${task}`).hidden = task !== chosen;
  }
  showReport(find(`#${chosen}`));
  scrollTo(0, 0);
}

function moveByKey(event) {
  const all = [...tabs.values()], at = all.indexOf(event.target);
  const index = { ArrowLeft: at - 1, ArrowRight: (at + 1) % all.length, Home: 0, End: -1 }[event.key];
  if (index === undefined) return;
  event.preventDefault();
  all.at(index).focus();
  all.at(index).click();
}

function warnOfLoss(event) {
  const hasDraft = [...document.querySelectorAll("textarea")].some((one) => one.value.trim() && one.value !== one.defaultValue);
  if (hasDraft || hasConversation()) event.preventDefault();
}

function showModels(models) {
  const ableTo = (task) => models.filter((model) => model.tasks.includes(task)).map((model) => model.id);
  for (const tab of tabs.keys()) {
    const form = find(`#${tab}`), tasks = tab === "talk" ? ["chat", "transcribe", "speak"] : [tab];
    const lacking = tasks.find((task) => !ableTo(task).length);
    setOptions(form.elements.model, ableTo(tasks[0]));
    Object.assign(find(".primary", form), { disabled: Boolean(lacking), title: lacking ? `No model here can ${lacking}` : "" });
  }
  find("#chat").elements.dictate.hidden = !ableTo("transcribe").length;
}

async function poll() {
  try {
    if (!document.hidden) {
      const [models, status] = await Promise.all(["v1/models", "status"].map(get));
      showModels(models.data);
      showStages(status.replicas);
      await showVoices();
    }
  } catch (error) {
    showTrouble(error.message);
  }
  setTimeout(poll, find(".busy") ? 250 : 1000);
}

for (const [task, tab] of tabs) {
  tab.addEventListener("click", () => {
    history.pushState(null, "", `#${task}`); // setting the hash would take the focus from the tab
    showTab();
  });
}
find("#key").addEventListener("submit", (event) => event.preventDefault());
find("nav").addEventListener("keydown", moveByKey);
addEventListener("beforeunload", warnOfLoss);
addEventListener("hashchange", showTab);
showTab();
poll();
