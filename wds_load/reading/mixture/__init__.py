"""A mixture's batches.

feed     one key's examples, and their plan
supply   the feeds of today's datasets, and of the datasets as a state knew them
reading  a feed's planned batches, read and made
mixing   all keys from some standing on, and the state of that
streams  one rank's batches of a mixing, with or without `global_batches`
"""
