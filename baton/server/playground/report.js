// Where the last request's time went, and its command.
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

// Call it as a request begins, and its result with the response's timings once it has ended.
export function report(command) {
  const began = performance.now();
  find("#command").hidden = false;
  find("#command pre").textContent = command;
  find("#total").textContent = "";
  find("#timings").replaceChildren(element("p", { className: "hint" }, "No timings yet."));
  return (timings) => {
    const phases = Object.keys(PHASES).filter((phase) => Number.isFinite(timings[`${phase}_ms`]));
    const row = (phase) => {
      const label = PHASES[phase] + (phase === "transfer" ? `, ${size(timings.transfer_bytes)}` : "");
      const parts = [swatch(phase, { className: "dot" }), element("span", {}, label), duration(timings[`${phase}_ms`])];
      return element("div", { className: "phase" }, ...parts);
    };
    const bar = element("div", { className: "bar" }, ...phases.map((phase) => swatch(phase, {}, timings[`${phase}_ms`])));
    find("#total").textContent = `${duration(performance.now() - began)} in all`;
    find("#timings").replaceChildren(bar, ...phases.map(row));
  };
}

find("#command button").addEventListener("click", () => {
  getSelection().selectAllChildren(find("#command pre"));
  navigator.clipboard?.writeText(find("#command pre").textContent); // only a secure page has a clipboard
});
