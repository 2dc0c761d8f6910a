// A spoken conversation, over the realtime socket.
import { get, key } from "./api.js";
import { element, find, fromBase64 } from "./dom.js";
import { onSubmit, showError } from "./run.js";
import { closeMicrophone, openMicrophone, play, RATE } from "./sound.js";

const form = find("#talk"), log = find(".log", form), status = find("[role=status]", form);

// Plays the answers, and knows how much of the last has been heard.
class Loudspeaker {
  #itemId = null;
  #end = 0; // on the context's clock
  #seconds = 0; // of the item, queued so far

  constructor(context) {
    this.context = context;
    this.#connect();
  }

  add(itemId, samples) {
    if (itemId !== this.#itemId) [this.#itemId, this.#seconds] = [itemId, 0];
    this.#end = play(this.context, samples, Math.max(this.#end, this.context.currentTime + 0.05), this.output);
    this.#seconds += samples.length / RATE;
  }

  // Falls silent. If an item was playing, it returns the fields that tell the server where it was cut off.
  interrupt() {
    const unheard = this.#end - this.context.currentTime;
    if (unheard <= 0) return null;
    this.output.disconnect();
    this.#connect();
    this.#end = 0;
    return { item_id: this.#itemId, content_index: 0, audio_end_ms: Math.max(0, Math.round(1000 * (this.#seconds - unheard))) };
  }

  #connect() {
    this.output = this.context.createGain();
    this.output.connect(this.context.destination);
  }
}

function connect() {
  const url = new URL(`v1/realtime?model=${encodeURIComponent(form.elements.model.value)}`, location.href);
  url.protocol = url.protocol.replace("http", "ws");
  try {
    return new WebSocket(url, ["realtime", ...(key() ? [`openai-insecure-api-key.${key()}`] : [])]);
  } catch {
    throw new Error("A browser cannot send this API key over a socket. Use one of letters, digits and hyphens.");
  }
}

// What to do for each kind of the server's events.
function handlers(send, loudspeaker) {
  const bubbles = new Map(), transcription = "conversation.item.input_audio_transcription";
  const add = (id, className) => log.append(bubbles.set(id, element("div", { className })).get(id));
  return {
    "session.updated": () => (status.textContent = "Listening"),
    "input_audio_buffer.speech_started": ({ item_id: id }) => {
      const cut = loudspeaker.interrupt();
      if (cut) {
        send("conversation.item.truncate", cut);
        send("conversation.item.retrieve", { item_id: cut.item_id });
      }
      add(id, "message user");
      bubbles.get(id).append("…");
    },
    [`${transcription}.completed`]: ({ item_id: id, transcript }) => (transcript ? bubbles.get(id).replaceChildren(transcript) : bubbles.get(id).remove()),
    [`${transcription}.failed`]: ({ error }) => showError(form, error.message),
    "response.output_item.added": ({ item }) => add(item.id, "message"),
    "response.output_audio_transcript.delta": ({ item_id: id, delta }) => bubbles.get(id).append(bubbles.get(id).textContent ? delta : delta.trimStart()),
    "response.output_audio.delta": ({ item_id: id, delta }) => loudspeaker.add(id, new Int16Array(fromBase64(delta).buffer)),
    "conversation.item.retrieved": ({ item }) => bubbles.get(item.id).replaceChildren(`${item.content[0].transcript.trim()} —`),
    "response.done": ({ response }) => showError(form, response.status_details?.error?.message),
    error: ({ error }) => showError(form, error.message),
  };
}

async function converse(run, microphone, input, output) {
  await get("v1/models"); // a socket would not say why it is refused
  await input.audioWorklet.addModule("static/capture.js");
  const capture = new AudioWorkletNode(input, "capture", { numberOfOutputs: 0, processorOptions: { rate: RATE } });
  const source = input.createMediaStreamSource(microphone), socket = connect();
  const send = (type, fields) => socket.readyState === WebSocket.OPEN && socket.send(JSON.stringify({ type, ...fields }));
  const handle = handlers(send, new Loudspeaker(output));
  capture.port.onmessage = ({ data }) => send("input_audio_buffer.append", { audio: btoa(String.fromCharCode(...new Uint8Array(data.buffer))) });
  socket.onopen = () => {
    log.replaceChildren();
    send("session.update", { session: { instructions: form.elements.prompt.value.trim(), seed: run.seed } });
    source.connect(capture);
  };
  socket.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    handle[event.type]?.(event);
    log.scrollTop = log.scrollHeight;
  };
  await new Promise((resolve, reject) => {
    socket.onclose = ({ reason }) => reject(new Error(reason || "The connection to the server was lost."));
    run.signal.aborted ? resolve() : run.signal.addEventListener("abort", resolve);
  }).finally(() => socket.close());
}

onSubmit(form, async (run) => {
  const microphone = await openMicrophone(), input = new AudioContext(), output = new AudioContext({ sampleRate: RATE });
  try {
    await converse(run, microphone, input, output);
  } finally {
    closeMicrophone(microphone);
    input.close();
    output.close();
    status.textContent = "";
  }
});
