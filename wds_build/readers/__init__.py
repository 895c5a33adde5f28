"""Files to rows.

source_files  a source as a list of readers: SOURCE on a store, or rows in memory
listing       SOURCE (a folder, a file or a glob) to a list of files
layouts       the table of file readers, and the ordered table that says which files hold the rows
other_files   the files that give no rows: tools' metadata, and those that are passed over
file_reader   the readers' base class: a file's scan, its blocks, and decompression
arrow_files   the readers of parquet and Arrow; `json_file`, `csv_file` and `tar_file` are the rest
cells         a row, and the conversions of its single values
"""
