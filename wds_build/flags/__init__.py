"""The flags of `wds-build`, which are also the keyword arguments of `wds_build.build`.

parser    the whole parser; `rows` and `samples` add their groups to it
keywords  a call of `build()` as a command line
fields    parsed flags as settings dataclasses
"""
