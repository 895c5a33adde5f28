"""Built datasets as SOURCE. A rewrite is a build whose config is the stored one plus overrides.

inputs   finding the datasets, and a stored sample as a trajectory
model    the settings, tokenizer and codes that it inherits; whether images are encoded again
lineage  what a dataset remembers of its rows and its filters, for whatever is added to it
content  duplicates, a benchmark's images and questions, and images that are held out
naming   the samples that a list or a --join file names; a merge's new ids
choice   the samples that `--subset`, `--where`, `--dedupe` and the other filters keep
source   the `BuildSource`: each shard is a file, and each chosen sample a row
"""
