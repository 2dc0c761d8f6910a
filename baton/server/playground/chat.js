import { events, failure } from "./api.js";
import { curl } from "./curl.js";
import { element, find } from "./dom.js";
import { checkPicture, isVideo, onFiles, preview, withFreeName } from "./files.js";
import { onSubmit, showError } from "./run.js";

const PATH = "v1/chat/completions";
const CODE_OR_TABLE = /(^ *```[^]*?(?:^ *```|$(?![^]))|(?:^ *\|.*\n?)+)/m;
const form = find("#chat"), log = find(".log", form), hint = find(".hint", log), prompt = form.elements.prompt;
let messages = [], attached = [], filesByUrl = new Map(), follows = true, lastTop = 0;

export const hasConversation = () => messages.length > 0 || attached.length > 0 || form.classList.contains("busy");

function attach(files) {
  attached = files;
  const chip = (file) => {
    const onclick = () => attach(attached.filter((other) => other !== file));
    return element("button", { type: "button", title: `Remove ${file.name}`, onclick }, element("span", {}, file.name), "✕");
  };
  find(".attachments", form).replaceChildren(...attached.map(chip));
}

async function partOf(file) {
  const reader = new FileReader(), type = isVideo(file) ? "video_url" : "image_url";
  const unread = () => new Error(`${file.name} cannot be read. Attach it again.`);
  await new Promise((onload, reject) => Object.assign(reader, { onload, onerror: () => reject(unread()) }).readAsDataURL(file));
  filesByUrl.set(reader.result, file);
  return { type, [type]: { url: reader.result } };
}

// Keeps the end in view, unless the user has scrolled away from it.
function follow() {
  if (log.scrollHeight - log.scrollTop - log.clientHeight < 4) follows = true;
  else if (log.scrollTop < lastTop - 1) follows = false;
  if (follows) log.scrollTop = log.scrollHeight;
  lastTop = log.scrollTop;
}

// Every second piece is what the pattern matched.
const styled = (text) => text.split(CODE_OR_TABLE).map((piece, index) => (index % 2 ? element("code", {}, piece) : piece));

function timingsOf({ metrics, timings }) {
  if (!metrics) return timings;
  return { queue_ms: metrics.queue_time_ms, prefill_ms: metrics.time_to_first_token_ms, decode_ms: metrics.generation_time_ms };
}

function withAdvice(error, history) {
  if (error.code === "unsupported_media") return failure(`${error.message}. Remove the attachment, or choose another model.`);
  if (error.code !== "context_length_exceeded") return error;
  if (history.length) return failure("With this message, the conversation is more than the model can read. Press “New chat” to go on.");
  return failure("This message is more than the model can read. Shorten it, or attach less.");
}

async function receive(run, body, answer, bubble) {
  const [thought, words] = bubble.children;
  for await (const chunk of events(PATH, body, run.signal, ({ choices }) => Boolean(choices[0]?.finish_reason))) {
    const { delta = {}, finish_reason: reason } = chunk.choices[0] ?? {};
    if (!run.isShown) run.show(curl(PATH, body, { files: filesByUrl }));
    follow();
    thought.append(delta.reasoning ?? "");
    if (delta.content) words.replaceChildren(...styled((answer.content += delta.content)));
    for (const image of delta.images ?? []) {
      (answer.images ??= []).push(image);
      bubble.append(element("img", { src: image.image_url.url, alt: "The drawing" }));
    }
    if (reason === "length") run.note("Cut short: the model reached its limit of length. Press “New chat” for more room.");
    if (timingsOf(chunk)) run.time(timingsOf(chunk));
    follow();
  }
}

const stop = onSubmit(form, async (run) => {
  const text = prompt.value.trim(), files = attached, history = messages;
  if (!text && !files.length) return;
  const answer = { role: "assistant", content: "" }, question = { role: "user", content: text };
  const bubble = element("div", { className: "message" }, element("span", { className: "thought" }), element("span", {}));
  const added = [element("div", { className: "message user" }, ...files.map(preview), text), bubble, run.caption];
  hint.remove();
  log.append(...added);
  [prompt.value, follows, lastTop] = ["", true, 0];
  attach([]);
  follow();
  try {
    if (files.length) question.content = [...(await Promise.all(files.map(partOf))), ...(text ? [{ type: "text", text }] : [])];
    const fields = { model: form.elements.model.value, messages: [...history, question], seed: run.seed };
    await receive(run, { ...fields, stream: true, stream_options: { include_usage: true } }, answer, bubble);
  } catch (error) {
    throw withAdvice(error, history);
  } finally {
    if (run.isShown) {
      history.push(question, answer);
    } else if (history === messages) { // a question that was refused must not spoil the next one, nor be lost
      added.forEach((node) => node.remove());
      prompt.value = [text, prompt.value].filter(Boolean).join("\n");
      attach([...files, ...attached]);
    }
    setTimeout(follow); // once the caption has its note
  }
});

onFiles(form, async (files) => {
  showError(form, null);
  for (const file of files) {
    try {
      if (!isVideo(file)) await checkPicture(file);
      attach([...attached, withFreeName(file)]);
    } catch (error) {
      showError(form, error.message);
    }
  }
});
for (const name of ["load", "loadedmetadata"]) log.addEventListener(name, follow, { capture: true });
form.elements.clear.addEventListener("click", () => {
  stop();
  [messages, filesByUrl] = [[], new Map()];
  log.replaceChildren(hint);
  showError(form, null);
});
