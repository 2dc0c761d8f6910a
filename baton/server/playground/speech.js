// Speech that plays as it streams: each piece of samples is queued right behind the last.
import { events, get } from "./api.js";
import { curl } from "./curl.js";
import { filledIn, find, fromBase64, offer, setOptions } from "./dom.js";
import { freeName } from "./files.js";
import { onSubmit } from "./run.js";
import { play, RATE } from "./sound.js";

const PATH = "v1/audio/speech", BARS = 150;
const form = find("#speak"), canvas = find("canvas", form), player = find("audio", form);
let voicesOf = null; // the model whose voices are listed

function drawWave(pieces) {
  const pen = canvas.getContext("2d"), peaks = new Array(BARS).fill(0), step = canvas.width / BARS;
  const total = pieces.reduce((sum, piece) => sum + piece.length, 0);
  let offset = 0;
  for (const piece of pieces) {
    for (let index = 0; index < piece.length; index += 16) {
      const bar = Math.floor(((offset + index) / total) * BARS);
      peaks[bar] = Math.max(peaks[bar], Math.abs(piece[index]) / 32768);
    }
    offset += piece.length;
  }
  [canvas.hidden, find(".hint", form).hidden] = [false, true];
  pen.clearRect(0, 0, canvas.width, canvas.height);
  pen.fillStyle = getComputedStyle(canvas).color;
  peaks.forEach((peak, bar) => pen.fillRect(bar * step, (canvas.height * (1 - peak)) / 2 - 2, step - 3, canvas.height * peak + 4));
}

function wav(pieces, name) {
  const bytes = pieces.reduce((sum, piece) => sum + piece.byteLength, 0);
  const format = [new Uint32Array([16]), new Uint16Array([1, 1]), new Uint32Array([RATE, 2 * RATE]), new Uint16Array([2, 16])];
  const parts = ["RIFF", new Uint32Array([36 + bytes]), "WAVEfmt ", ...format, "data", new Uint32Array([bytes]), ...pieces];
  return new File(parts, name, { type: "audio/wav" });
}

function offerSound(file) {
  offer(form, file);
  player.hidden = !file;
  if (file) player.src = find("a.button", form).href;
}

// Ends when the sound does, or when the user stops it or takes to the player.
function played(seconds, signal) {
  return new Promise((resolve) => {
    setTimeout(resolve, 1000 * seconds);
    signal.addEventListener("abort", resolve);
    player.onplay = resolve;
  });
}

const isLast = (event) => event.type === "speech.audio.done";

onSubmit(form, async (run) => {
  const fields = { ...filledIn(form, "model", "voice", "speed"), input: form.elements.prompt.value, seed: run.seed };
  const context = new AudioContext({ sampleRate: RATE }), pieces = [], name = freeName(`speech-${run.seed}.wav`);
  let end = 0;
  player.pause();
  try {
    for await (const event of events(PATH, { ...fields, response_format: "pcm", stream_format: "sse" }, run.signal, isLast)) {
      if (!run.isShown) {
        run.show(curl(PATH, { ...fields, response_format: "wav" }, { output: name }));
        find(".caption", form).replaceWith(run.caption);
        offerSound(null);
      }
      if (isLast(event)) {
        offerSound(wav(pieces, name));
        run.time(event.timings);
      } else {
        pieces.push(new Int16Array(fromBase64(event.audio).buffer));
        end = play(context, pieces.at(-1), Math.max(end, context.currentTime + 0.05));
        drawWave(pieces);
      }
    }
    await played(end - context.currentTime + 0.2, run.signal);
  } finally {
    context.close();
  }
});

// Lists the chosen model's voices, unless they are listed. If that fails, the next poll calls it again.
export async function showVoices() {
  const model = form.elements.model.value;
  if (!model || model === voicesOf) return;
  const answer = await get(`v1/audio/voices?model=${encodeURIComponent(model)}`).catch(() => null);
  if (model !== form.elements.model.value) return;
  setOptions(form.elements.voice, answer?.voices.map((voice) => voice.id ?? voice) ?? []);
  voicesOf = answer && model;
}

form.elements.model.addEventListener("change", showVoices);
