"""A vLLM platform that runs the CUDA wheel on a CPU, with the model runner that GPUs use."""

CACHED_SEQUENCES = 4  # of full length, for which an engine on a CPU takes room if it is left to choose
