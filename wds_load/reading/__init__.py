"""From a sampler's steps to batches. `Loader`, `Mixture`, `Dataset` and the adapters share it.

records   some samples' bytes, read in large forward ranges on threads, and checked
reader    steps as batches, with the next fetch being read meanwhile
samples   samples by their rows, for `Dataset` and the commands; it needs no torch
prefetch  batches made ahead of the training loop, and the figures of `stats()`
"""
