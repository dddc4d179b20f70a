"""CUDA kernels, written in Triton."""
