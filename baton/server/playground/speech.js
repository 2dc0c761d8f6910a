// Speech that plays as it streams: each piece of samples is queued right behind the last.
import { call, curl, events } from "./api.js";
import { filledIn, find, onSubmit, setOptions } from "./dom.js";
import { report } from "./report.js";

const PATH = "v1/audio/speech", RATE = 24000, BARS = 150;
const form = find("#speak"), canvas = find("canvas", form), player = find("audio", form);
let context = null;

function play(samples, at) {
  const node = context.createBufferSource();
  node.buffer = context.createBuffer(1, samples.length, RATE);
  node.buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
  node.connect(context.destination);
  node.start(at);
  return at + node.buffer.duration;
}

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

function wav(pieces) {
  const bytes = pieces.reduce((sum, piece) => sum + piece.byteLength, 0);
  const format = [new Uint32Array([16]), new Uint16Array([1, 1]), new Uint32Array([RATE, 2 * RATE]), new Uint16Array([2, 16])];
  const parts = ["RIFF", new Uint32Array([36 + bytes]), "WAVEfmt ", ...format, "data", new Uint32Array([bytes]), ...pieces];
  return new Blob(parts, { type: "audio/wav" });
}

function hush() {
  context?.close();
  context = null;
}

onSubmit(form, async (signal) => {
  const fields = { ...filledIn(form, "model", "voice", "speed"), input: form.elements.prompt.value };
  const finish = report(curl(PATH, fields, { output: "speech.mp3" })), pieces = [];
  hush();
  player.pause();
  [context, player.hidden] = [new AudioContext({ sampleRate: RATE }), true];
  signal.addEventListener("abort", hush);
  let end = 0;
  for await (const event of events(PATH, { ...fields, response_format: "pcm", stream_format: "sse" }, signal)) {
    if (event.audio) {
      pieces.push(new Int16Array(Uint8Array.from(atob(event.audio), (letter) => letter.charCodeAt(0)).buffer));
      end = play(pieces.at(-1), Math.max(end, context.currentTime + 0.05));
      drawWave(pieces);
    } else {
      URL.revokeObjectURL(player.src);
      [player.src, player.hidden] = [URL.createObjectURL(wav(pieces)), false];
      finish(event.timings);
    }
  }
});

player.addEventListener("play", hush);
form.elements.model.addEventListener("change", async ({ target }) => {
  const path = `v1/audio/voices?model=${encodeURIComponent(target.value)}`;
  const voices = target.value ? (await (await call(path)).json()).voices : [];
  setOptions(form.elements.voice, voices.map((voice) => voice.id));
});
