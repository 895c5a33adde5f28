"""From a sampler's steps to batches. `Loader`, `Mixture`, `Dataset` and the adapters share it.

ranges    some samples' bytes, read in large forward ranges on threads
records   those bytes checked, and decoded or sliced into batches' arrays
reader    steps as batches, with the next fetch being read meanwhile
samples   samples by their rows, for `Dataset` and the commands; it needs no torch
prefetch  batches made ahead of the training loop, and the figures of `stats()`
"""
