"""Loaders inside training frameworks. A framework is imported only by its own file.

`trainer` (with `trainer_steps`), `trl` (with `grpo` and `grpo_steps`),
`lightning` and `webdataset` each serve that library, and `generation` evaluates a transformers
model, in a trainer or without one.
The other files are what a loader itself needs to know of its surroundings: the ranks and their
collective calls, `DataLoader` workers (`workers` and `worker_channels`), and wrappers that would
lose batches.
"""
