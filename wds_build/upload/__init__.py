"""`wds-upload`: copying a finished dataset between folders, S3 and the Hugging Face Hub.

`cli` decides what to send and to delete, `destinations` does it, and `card` writes the dataset's
`README.md`.
"""
