"""Files to rows.

listing       SOURCE (a folder, a file or a glob) to a list of files
source_files  which of those hold rows, each as a reader
layouts       the table of file readers; rows that are files themselves, and rows in memory
metadata      the files that describe rows: lists of splits, tools' files, tables of figures
unread_files  the files that no reader takes: refused, or passed over with a notice
copies        the files whose rows are in other files too
file_splits   a file's split, by its name or a card
file_reader   the readers' base class: a file's scan, its blocks, and decompression
arrow_files   the readers of parquet and Arrow
json_file     the reader of JSON, with `json_object`; `csv_file` and `tar_file` are the rest
id_file       the reader of token ids in `.bin` and `.npy` files
cells         a row, and the conversions of its single values
"""
