"""Rows to trajectories.

source     SOURCE, opened: `reader` converts each file's rows, as `source_settings` say
formats    the table of row formats: `chat/`, `thinkmorph`, `zebra`, `interleaved`, `records`, and
           a user's `plugin`
columns    a row under its format's column names; `tracking` notes which values were read
leftovers  notices for the values that were not, and `doubts` for those that look like mistakes
tidy       the checks that every trajectory passes
kept       the columns of `--keep-column`, and `joined` those of `--join`
"""
