// One request of a tab, from its click to its result: the only place that knows running, finished and failed.
import { element, find } from "./dom.js";
import { showReport } from "./report.js";

class Run {
  #stopper = new AbortController();
  #began = performance.now();
  signal = this.#stopper.signal;
  caption = element("div", { className: "caption" }); // goes beside the result
  isShown = false;

  constructor(form) {
    this.form = form;
    // Choosing the seed here lets the command repeat the request. One that a number would round stays a text.
    const typed = form.elements.seed.value.trim();
    const seed = typed || String(crypto.getRandomValues(new Uint32Array(1))[0] >>> 1);
    this.seed = Number.isSafeInteger(+seed) ? +seed : seed;
  }

  stop() {
    this.#stopper.abort();
  }

  // Call it at the first output. Until then, the tab keeps its last result with all that belongs to that.
  show(command) {
    const onclick = () => (this.form.elements.seed.value = this.seed);
    this.caption.append(element("button", { type: "button", title: "Use this seed again", onclick }, `Seed ${this.seed}`));
    [this.isShown, this.command] = [true, command];
    showReport(this.form, this);
  }

  time(timings) {
    [this.timings, this.milliseconds] = [timings, performance.now() - this.#began];
    showReport(this.form, this);
  }

  note(text) {
    this.caption.append(element("span", { className: "error", role: "status" }, text));
  }
}

export function showError(form, message) {
  Object.assign(find("[role=alert]", form), { hidden: !message, textContent: message ?? "" });
}

// Runs `work` on each submission; meanwhile the form's button stops it. Returns a function that stops it too.
export function onSubmit(form, work) {
  const button = find(".primary", form), label = button.textContent;
  let run = null;
  form.elements.prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!run && !button.disabled) form.requestSubmit();
  });
  button.addEventListener("click", (event) => {
    const isDouble = event.detail > 1;
    if (run || isDouble) event.preventDefault();
    if (!isDouble) run?.stop();
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (run) return;
    [run, button.textContent] = [new Run(form), "Stop"];
    showError(form, null);
    form.classList.add("busy");
    try {
      await work(run);
    } catch (failure) {
      if (run.isShown) run.note(`Incomplete. ${run.signal.aborted ? "You stopped it." : failure.message}`);
      else if (!run.signal.aborted) showError(form, failure.message);
    }
    [run, button.textContent] = [null, label];
    form.classList.remove("busy");
  });
  return () => run?.stop();
}
