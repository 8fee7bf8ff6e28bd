"""Kernels, bandwidths, datasets and the numerical primitives that they use."""
