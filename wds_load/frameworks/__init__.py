"""Loaders inside training frameworks. A framework is imported only by its own file.

`trainer` (with `trainer_steps`), `trl` (with `grpo` and `grpo_steps`) and `lightning` each serve
that library, and `generation` evaluates a transformers model, in a trainer or without one.
The other files are what a loader itself needs to know of its surroundings: the ranks and wrappers
(`distributed`), an update's `totals`, and `DataLoader` workers (`workers`, `worker_channels`).
"""
