"""From a row's trajectory to its sample.

`identity` gives a row its id and its group, and `splits` its split. `sample_builder` turns it into
tokens, with `fitting` for a row that is too long. `pipeline` runs those steps and the image encoder
over many rows at once.
"""
