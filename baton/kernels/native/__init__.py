"""Kernels in C for a CPU, compiled for this machine on first use. Without a compiler, torch does their work."""
