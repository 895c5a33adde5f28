"""`wds-upload`: copying a finished dataset between folders, S3 and the Hugging Face Hub.

`cli` has the command and decides what to send, `destinations` sends it, and `card` writes the
dataset's `README.md`.
"""
