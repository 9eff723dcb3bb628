"""Triton kernels that read the CPU's packed weights. Importing `sizes` or `tiles` needs neither torch nor Triton."""
