"""Triton kernels, each with the function that makes its launch.

No argument of a kernel depends on a pass. The row count lies in device memory, and only the grid grows
with it, so every pass runs the same compiled code. Rows past the count are neither read nor written.
"""
