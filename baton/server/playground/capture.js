// Runs on the browser's audio thread, and posts the microphone's samples every 32 ms or so.
// It resamples them, since Firefox hears a microphone only at its own rate: each is the mean over its span of time.
registerProcessor("capture", class extends AudioWorkletProcessor {
  samples = [];
  sum = 0;
  filled = 0; // how much of the next sample's span `sum` covers

  constructor({ processorOptions: { rate } }) {
    super();
    this.rate = rate;
  }

  process([[channel = []]]) {
    channel.forEach((heard) => this.add(heard));
    if (this.samples.length >= 0.032 * this.rate) {
      this.port.postMessage(Int16Array.from(this.samples.splice(0), (sample) => 32767 * Math.max(-1, Math.min(1, sample))));
    }
    return true;
  }

  add(heard) {
    let span = this.rate / sampleRate;
    while (this.filled + span >= 1) {
      this.samples.push(this.sum + (1 - this.filled) * heard);
      span -= 1 - this.filled;
      this.sum = this.filled = 0;
    }
    this.sum += span * heard;
    this.filled += span;
  }
});
