"""`wds-inspect`. Only `--decoder` imports torch.

cli          the command, and its table of subcommands
summary, show, verify, report/, plan, export, subset      one subcommand each
target       what a location is: a dataset, an unfinished build or a lone tar
chat_rows    a sample as the rows that `export` writes for other trainers
rendering    a sample as JSON, as segments of decoded text, and as pictures
shard_check  what must hold in a shard, and in each of its samples
"""
