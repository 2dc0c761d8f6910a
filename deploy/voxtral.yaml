# Voxtral TTS on one GPU of 24 GB. Its weights are not for commercial use.
models:
  - source: mistralai/Voxtral-4B-TTS-2603
    name: voxtral
    aliases:
      narrator: {voice: neutral_male, speed: 0.95}
