// Runs on the browser's audio thread, and posts the microphone's samples every 32 ms or so.
registerProcessor("capture", class extends AudioWorkletProcessor {
  samples = [];

  process([[channel = []]]) {
    this.samples.push(...channel);
    if (this.samples.length >= 0.032 * sampleRate) {
      this.port.postMessage(Int16Array.from(this.samples.splice(0), (sample) => 32767 * Math.max(-1, Math.min(1, sample))));
    }
    return true;
  }
});
