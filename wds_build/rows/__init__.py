"""Rows to trajectories.

source          SOURCE, opened: each file's row format, and each row converted by it
formats         the tables of row formats and of published sets, and the guess from a file's columns
chat/           the format `chat`
simple_formats  the other built-in formats
plugin          a user's own format
columns         what a row format is, and a row under its format's column names
tracking        which of a row's values a format has used
unused          what is done about the others, and about likely mistakes in texts
normalise       the checks that every trajectory passes
row_splits      the split that a source gives a row
kept_columns    the columns that are stored with a sample: `--keep-column` and `--join`
"""
