"""Built datasets as SOURCE. A rewrite is a build whose config is the stored one plus overrides.

datasets  finding the datasets, and what each remembers of its rows and its filters
model     the settings, tokenizer and codes that it inherits; whether images are encoded again
content   a stored sample as a trajectory; duplicates, a benchmark's questions, held-out images
naming    the samples that a list or a --join file names; a merge's new ids
choice    the samples that `--subset`, `--where`, `--dedupe` and the other filters keep
source    the `BuildSource`: each shard is a file, and each chosen sample a row
"""
