"""A vLLM platform that runs the CUDA wheel on a CPU, with the model runner that GPUs use."""
