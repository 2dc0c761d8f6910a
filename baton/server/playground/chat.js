import { curl, events } from "./api.js";
import { element, find, onSubmit } from "./dom.js";
import { report } from "./report.js";

const PATH = "v1/chat/completions";
const form = find("#chat"), log = find(".log", form), hint = find(".hint", log);
let messages = [], attached = [], fileNames = new Map();

function attach(files) {
  attached = files;
  const chip = (file) => {
    const onclick = () => attach(attached.filter((other) => other !== file));
    return element("button", { type: "button", title: "Remove", onclick }, `${file.name} ✕`);
  };
  find(".attachments", form).replaceChildren(...attached.map(chip));
}

async function partOf(file) {
  const reader = new FileReader(), type = file.type.startsWith("video/") ? "video_url" : "image_url";
  await new Promise((resolve, reject) => Object.assign(reader, { onload: resolve, onerror: reject }).readAsDataURL(file));
  fileNames.set(reader.result, file.name);
  return { type, [type]: { url: reader.result } };
}

const preview = (file) =>
  element(file.type.startsWith("video/") ? "video" : "img", { src: URL.createObjectURL(file), alt: file.name, controls: true });

function timingsOf({ metrics, timings }) {
  if (!metrics) return timings;
  return { queue_ms: metrics.queue_time_ms, prefill_ms: metrics.time_to_first_token_ms, decode_ms: metrics.generation_time_ms };
}

onSubmit(form, async (signal) => {
  const text = form.elements.prompt.value.trim() || (attached.length ? "" : form.elements.prompt.placeholder), files = attached;
  const parts = [...(await Promise.all(files.map(partOf))), ...(text ? [{ type: "text", text }] : [])];
  const history = messages, question = { role: "user", content: files.length ? parts : text };
  const answer = { role: "assistant", content: "" };
  const body = { model: form.elements.model.value, messages: [...history, question], stream: true, stream_options: { include_usage: true } };
  const thought = element("span", { className: "thought" }), words = element("span", {});
  const bubbles = [element("div", { className: "message user" }, ...files.map(preview), text), element("div", { className: "message" }, thought, words)];
  const finish = report(curl(PATH, body, { fileNames }));
  hint.remove();
  log.append(...bubbles);
  log.scrollTop = log.scrollHeight;
  form.elements.prompt.value = "";
  attach([]);
  try {
    for await (const chunk of events(PATH, body, signal)) {
      const delta = chunk.choices[0]?.delta ?? {}, follows = log.scrollHeight - log.scrollTop - log.clientHeight < 300;
      thought.append(delta.reasoning ?? "");
      words.textContent = answer.content += delta.content ?? "";
      for (const image of delta.images ?? []) {
        (answer.images ??= []).push(image);
        bubbles[1].append(element("img", { src: image.image_url.url, alt: text }));
      }
      if (follows) log.scrollTop = log.scrollHeight;
      if (timingsOf(chunk)) finish(timingsOf(chunk));
    }
  } finally {
    if (answer.content || answer.images) {
      history.push(question, answer);
    } else { // a question that was refused must not spoil the next one
      bubbles.forEach((bubble) => bubble.remove());
      form.elements.prompt.value ||= text;
      attach([...files, ...attached]);
    }
  }
});

form.elements.files.addEventListener("change", ({ target }) => {
  attach([...attached, ...target.files]);
  target.value = "";
});
form.elements.prompt.addEventListener("paste", ({ clipboardData }) => attach([...attached, ...clipboardData.files]));
form.elements.clear.addEventListener("click", () => {
  [messages, fileNames] = [[], new Map()];
  log.replaceChildren(hint);
});
