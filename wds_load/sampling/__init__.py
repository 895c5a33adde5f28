"""The order of an epoch, as pure functions from lengths to sample numbers. No I/O and no torch.

eras      cut a large dataset into parts that are planned one at a time
pools     shuffle shards and short runs of them, and take a few dozen runs at a time
batching  cut each pool into batches, or pack it into rows
epoch     the list of batches, which does not depend on the world size
ranks     give each rank an equal stretch of that list, and divide what is left after a resize
balance   what batches cost; the dear ones at the same steps on all ranks
position  a place in that order, and its saved form
cursor    a loader's position as iterations, `set_epoch` and restores move it
mixture   which key has each step of a mixture, and which of its batches a rank takes
"""
