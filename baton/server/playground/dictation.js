// The chat's Dictate button: it records until it is pressed again, and adds the transcript to the message.
import { events } from "./api.js";
import { find } from "./dom.js";
import { showError } from "./run.js";
import { closeMicrophone, openMicrophone } from "./sound.js";

const form = find("#chat"), { dictate: button, prompt } = form.elements;
let recorder = null;

function show(label, { isPressed = false, isWaiting = false } = {}) {
  Object.assign(button, { textContent: label, ariaPressed: String(isPressed), disabled: isWaiting });
}

async function record() {
  show("Dictate", { isWaiting: true });
  const microphone = await openMicrophone();
  try {
    recorder = new MediaRecorder(microphone);
    recorder.start();
    show("Done", { isPressed: true });
    return (await new Promise((resolve) => (recorder.ondataavailable = resolve))).data;
  } finally {
    recorder = null;
    closeMicrophone(microphone);
  }
}

async function transcribe(recording) {
  show("Writing…", { isWaiting: true });
  const body = new FormData(), isLast = (event) => event.type === "transcript.text.done";
  body.append("file", recording);
  body.append("stream", "true");
  let gap = /\S$/.test(prompt.value) ? " " : "";
  for await (const event of events("v1/audio/transcriptions", body, new AbortController().signal, isLast)) {
    if (!isLast(event)) [prompt.value, gap] = [prompt.value + gap + event.delta, ""];
    else if (!event.text) throw new Error("No words were heard.");
  }
  prompt.focus();
}

button.addEventListener("click", async () => {
  if (recorder) return recorder.stop();
  showError(form, null);
  await record().then(transcribe).catch((error) => showError(form, error.message));
  show("Dictate");
});
