// The loudspeaker and the microphone. Samples have 16 bits.
export const RATE = 24000;

// Queues samples at a time of the context, and returns the time at which they end.
export function play(context, samples, at, output = context.destination) {
  const node = context.createBufferSource();
  node.buffer = context.createBuffer(1, samples.length, RATE);
  node.buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
  node.connect(output);
  node.start(at);
  return at + node.buffer.duration;
}

export async function openMicrophone() {
  if (!navigator.mediaDevices) throw new Error("A browser allows the microphone only on localhost or over HTTPS.");
  return navigator.mediaDevices.getUserMedia({ audio: { echoCancellation: true, channelCount: 1 } }).catch((error) => {
    throw new Error(error.name === "NotAllowedError" ? "Allow this page to use the microphone." : "There is no microphone that works.");
  });
}

export const closeMicrophone = (microphone) => microphone.getTracks().forEach((track) => track.stop());
