"""The compiled sampler: a few operations on a row of candidates, and one small function for each step.

`run` walks a list of steps, so any order of any steps needs no new kernel.
A token's weight is its probability relative to the best token's, and Z is the sum of the weights.
Kernels avoid `:=`, which Numba fails to type.
"""
