"""`wds-inspect`: one file a subcommand, listed in `cli.py`. Nothing here imports torch.

target      what a location is: a dataset, an unfinished build or a lone tar
members     walking a tar that may be damaged
invariants  what must hold in every sample
segments    a sample's ids as stretches of decoded text
totals      a selection's counts, added up a few pieces of the index at a time
columns     the users' kept columns, and totals by their values
forecast    the figures of an epoch, for `plan`
report/     the HTML page, and its cards in a notebook
thumbnails  a sample's images, as stored or decoded from built-in codes
"""
