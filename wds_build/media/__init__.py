"""The images and videos that rows hold or name.

cells   a row's cell (bytes, base64, a path or a URL) to an `Image` or a `Video`; a TIFF's pages
paths   finding a file that a row names by path, in a folder or a zip
images  decoding, resizing and saving images; checking codes that a row brings in place of one
video   choosing and decoding a video's frames
"""
