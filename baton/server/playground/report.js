// Where the time of the result on show went, and its command.
import { element, find } from "./dom.js";

const PHASES = {
  queue: "Queue", generate: "Generating", prefill: "Prefill", transfer: "Transfer", denoise: "Denoising", decode: "Decoding",
};

const duration = (ms) => (ms >= 1000 ? `${(ms / 1000).toFixed(2)} s` : `${ms.toFixed(ms < 10 ? 1 : 0)} ms`);
const size = (bytes) => (bytes >= 1e6 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e3).toFixed(1)} kB`);

function swatch(phase, properties, grow = 0) {
  const made = element("i", properties);
  Object.assign(made.style, { background: `var(--${phase})`, flexGrow: grow });
  return made;
}

function timingRows(timings) {
  const phases = Object.keys(PHASES).filter((phase) => Number.isFinite(timings[`${phase}_ms`]));
  const row = (phase) => {
    const label = PHASES[phase] + (phase === "transfer" ? `, ${size(timings.transfer_bytes)}` : "");
    const parts = [swatch(phase, { className: "dot" }), element("span", {}, label), duration(timings[`${phase}_ms`])];
    return element("div", { className: "phase" }, ...parts);
  };
  const bar = element("div", { className: "bar" }, ...phases.map((phase) => swatch(phase, {}, timings[`${phase}_ms`])));
  return [bar, ...phases.map(row)];
}

const runs = new Map(); // by form

// Shows a form's last run, if that form is on show. With `run`, that becomes its last.
export function showReport(form, run = runs.get(form)) {
  runs.set(form, run);
  if (form.hidden) return;
  const { command, timings, milliseconds } = run ?? {};
  const link = (file) => element("a", { href: URL.createObjectURL(file), download: file.name }, file.name);
  find("#command").hidden = !command;
  find("#command pre").textContent = command?.text ?? "";
  find("#reads").hidden = !command?.reads.length;
  find("#reads span").replaceChildren(...(command?.reads ?? []).flatMap((file) => [", ", link(file)]).slice(1));
  find("#total").textContent = timings ? `${duration(milliseconds)} in all` : "";
  const hint = element("p", { className: "hint" }, run ? "No timings yet." : "Send a request to see.");
  find("#timings").replaceChildren(...(timings ? timingRows(timings) : [hint]));
}

find("#command button").addEventListener("click", async ({ target }) => {
  getSelection().selectAllChildren(find("#command pre"));
  // Only a secure page has a clipboard.
  const isCopied = await navigator.clipboard?.writeText(find("#command pre").textContent).then(() => true, () => false);
  target.textContent = isCopied || document.execCommand("copy") ? "Copied" : "Selected";
  setTimeout(() => (target.textContent = "Copy"), 2000);
});
