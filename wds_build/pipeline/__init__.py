"""From a row's trajectory to its sample.

`identity` gives a row its id and its group, and `splits` its split. `sample_builder` turns it into
tokens, with `answers` for what it teaches, `fitting` for a row that is too long and `pictures` for
its images. `pipeline` runs those steps and the image encoder over many rows at once.
"""
