"""`wds-upload`: copying a finished dataset between folders, S3 and the Hub."""
