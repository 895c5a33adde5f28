"""The engine. `Loader`, `Mixture`, `Dataset` and the adapters differ only in what they plan.

ranges    a pool's samples as large forward reads, on the reader threads
fetch     those bytes checked, as samples or as a batch's arrays; two pools at a time
damage    which samples are left out, and the words for a fault
batches   a pool's stored samples as batches
mixture/  a mixture's keys, their examples and their batches
stream    any of those made ahead of the training loop, and opened again after a fork
meter     what a stream has handed out, waited for and read
"""
