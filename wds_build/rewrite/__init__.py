"""Built datasets as SOURCE: each shard is a file of rows, whose images come as `Codes`.

datasets   finding them, and the settings that the flags leave as they were
model      their tokenizer and codes as a `Model`; which flags would need other codes
choice     the samples that `--where`, `--subset` and `--exclude` keep, from the index
content    those that `--dedupe` and `--decontaminate` keep, from a pass over them
shards     the chosen samples as rows
source     a row as a draft: `turns` takes it apart, and `origins` gives its id and its split
"""
