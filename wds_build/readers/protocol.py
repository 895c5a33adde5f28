# mypy: ignore-errors
"""TEMP-ALIAS: delete this file once rewrite/shards.py no longer uses it."""

from wds_build.readers.source_files import SourceFiles


class Containers(SourceFiles):
    def choose_files(self, fits_a_format, out=None):
        return self.with_rows(fits_a_format, out)

    def scan(self, file):
        return self.survey(file)

    def saved_scans(self, units):
        return self.saved_surveys(units)

    def media_finder(self, file):
        raise NotImplementedError

    def size(self, path):
        return self.store.sizes[path]

    def etag(self, path):
        return path

    def describe(self, path):
        return self.store.url


class FixedFiles:
    def __init__(self, url, sizes):
        self.url, self.sizes = url, sizes
