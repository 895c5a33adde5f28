"""Loaders inside training frameworks. A framework is imported only by its own file.

`trainer` (with `trainer_steps`), `trl`, `lightning` and `webdataset` each serve that library.
The other files are what a loader itself needs to know of its surroundings: the ranks and their
collective calls, `DataLoader` workers, and wrappers that would lose batches.
"""
