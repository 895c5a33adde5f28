"""`wds-upload DATASET DESTINATION`: the command, and what it sends and deletes.

Files that the destination's manifest names, and the new one does not, are *old*. Their paths are
stored in `OLD_FILES_LIST` before that manifest is replaced, so they can still be deleted after a
kill or after `--keep-old`.
"""

import argparse
import json
import re
import sys
from collections.abc import Sequence

from wds_build.upload.card import CARD_NAME, choose_card
from wds_build.upload.destinations import Destination, HubDestination, StoreDestination
from wds_load.errors import DatasetError, StoreError, UsageError
from wds_load.format import PACKAGE_VERSION
from wds_load.format.manifest import MANIFEST_NAME, REJECTS_NAME, FileRef, Manifest, dump_json
from wds_load.format.progress import BUILD_FOLDER
from wds_load.index.dataset_files import decode_manifest, read_file
from wds_load.storage import Store, open_store
from wds_load.storage.hub import BucketStore, HubStore
from wds_load.storage.ranged import WebStore
from wds_load.terminal import Progress, counted, format_size, positive, printable, run_command

OLD_FILES_LIST = "index/old-files.txt"

_HASHED_NAME = re.compile(r"[0-9a-f]{20}")
_BUILD_PLAN = re.compile(rf"{BUILD_FOLDER}/\d+/plan\.json")
_DESCRIPTION = """\
Copy a finished dataset, checking every file against its checksum. dataset.json goes last, so a
reader never sees half a dataset. Run again after a kill or an append, it sends only the rest.
"""
_EXAMPLES = """\
examples:
  wds-upload cot s3://bucket/cot
  wds-upload cot hf://datasets/me/cot --public
  wds-upload s3://bucket/cot /scratch/cot          download
  wds-upload cot s3://bucket/cot --dry-run

Credentials come from each store's usual variables and files, such as AWS_PROFILE and HF_TOKEN.
"""


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _make_parser().parse_args(arguments)
    return run_command("wds-upload", lambda: _run(flags))


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "wds-upload",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("dataset", metavar="DATASET", help="a folder, or any URL that the loader reads")
    add("destination", metavar="DESTINATION", help="s3://..., hf://datasets/OWNER/NAME or a folder")
    add("--dry-run", action="store_true", help="list the transfers, and change nothing")
    add("--replace", action="store_true", help="take another dataset's place, and delete its files")
    add("--keep-old", action="store_true", help="with --replace: leave them for running loaders")
    add("--public", action="store_true", help="make a new Hub repository public")
    add("--jobs", type=positive, default=8, metavar="N", help="files under way at once (default 8)")
    add("--version", action="version", version=f"%(prog)s {PACKAGE_VERSION}")
    return parser


def _run(flags: argparse.Namespace) -> None:
    if not flags.dataset or not flags.destination:
        raise UsageError("DATASET or DESTINATION is empty; write . for the current folder")
    source = open_store(flags.dataset)
    destination = _open_destination(flags.destination, flags.jobs, flags.public)
    upload = _Upload(source, destination, flags.replace, flags.keep_old)
    transfers = upload.transfers()
    url = printable(destination.url)
    total_bytes = sum(size for _, size in transfers)
    amount = f"{counted(len(transfers), 'file')} ({format_size(total_bytes)})"
    if not transfers:
        print(f"{url} is up to date.")
    elif flags.dry_run:
        for path, size in transfers:
            print(f"{format_size(size):>9}  {path}")
        print(f"Would send {amount} to {url}.")
    else:
        upload.send()
        upload.publish()
        print(f"Sent {amount}. {url} holds {upload.manifest.samples:,} samples.")

    if flags.dry_run:
        for path in upload.deletions:
            print(f"Would delete {printable(path)}")
    elif upload.deletions:
        upload.delete_old()


def _open_destination(location: str, jobs: int, public: bool) -> Destination:
    store = open_store(location)
    if isinstance(store, WebStore | BucketStore):
        raise UsageError(
            f"{store.url} is read only: give s3://, hf://datasets/OWNER/NAME or a folder"
        )
    if isinstance(store, HubStore):
        return HubDestination(store, jobs, public)
    if public:
        raise UsageError("--public is for a new repository on the Hub; a bucket has its own policy")
    return StoreDestination(store, jobs)


class _Upload:
    """Making one compares the two places, and writes nothing. Its methods are the steps."""

    def __init__(self, source: Store, destination: Destination, replace: bool, keep_old: bool):
        self._source = source
        self._destination = destination
        self._look_at_destination()
        data = source.read_if_present(MANIFEST_NAME)
        if data is None:
            raise DatasetError(
                f"{source.url} has no {MANIFEST_NAME}, so there is no finished dataset to send: "
                "check the path, or run its build again"
            )
        self.manifest = decode_manifest(source, data)
        # The source's `dataset.json`, byte for byte, and the destination's.
        self._manifest_bytes = data
        self._previous_bytes = self._read(MANIFEST_NAME)
        # Files that no dataset at the destination can be using under the same name.
        self._new_files: list[FileRef] = []
        # Files that replace others, and so go at the last moment: the card, a tokenizer.
        self._last_files: dict[str, bytes] = {}
        self._compare_files()
        previous = self._check_previous(replace)

        old_files = self._old_files(previous)
        tokenizer = self.manifest.tokenizer.file
        # The new tokenizer's path while it takes the place of one that a dataset is using.
        self._interim_tokenizer = None
        if previous and previous.tokenizer.file != tokenizer and tokenizer.path in self._last_files:
            self._interim_tokenizer = f"index/tokenizer-{tokenizer.sha256[:20]}.json"
            old_files.add(self._interim_tokenizer)
        if old_files and data != self._previous_bytes:
            self._last_files[OLD_FILES_LIST] = "".join(f"{p}\n" for p in sorted(old_files)).encode()
        #: What to delete once the new dataset is whole.
        self.deletions: list[str] = []
        if replace and not keep_old and (old_files or OLD_FILES_LIST in self._sizes):
            self.deletions = [*sorted(old_files), OLD_FILES_LIST]
        self._add_card(old_files)

    def transfers(self) -> list[tuple[str, int]]:
        """Each path and size, in the order of sending."""
        transfers = [(file.path, file.size) for file in self._new_files]
        transfers += [(path, len(data)) for path, data in self._last_files.items()]
        if self._manifest_bytes != self._previous_bytes:
            transfers.append((MANIFEST_NAME, len(self._manifest_bytes)))
        return transfers

    def send(self) -> None:
        with Progress(sum(file.size for file in self._new_files), "bytes") as progress:
            self._destination.send(self._source, self._new_files, progress.update)
        self._look_at_destination()
        for file in self.manifest.files:
            if file.path not in self._last_files and self._sizes.get(file.path) != file.size:
                raise DatasetError(
                    f"{file.path} did not arrive at {self._destination.url}, so nothing was "
                    "published. Something deletes files there or, on the Hub, a .gitignore "
                    "excludes them."
                )

    def publish(self) -> None:
        """Write the last files and the manifest, so that one whole dataset is always there."""
        previous = self._previous_bytes
        last_files = dict(self._last_files)
        if interim_path := self._interim_tokenizer:
            # The old dataset needs its own tokenizer under that name for as long as it is in force.
            # So the new dataset takes over first, with its tokenizer under another name.
            path = self.manifest.tokenizer.file.path
            tokenizer = last_files.pop(path)
            content = json.loads(self._manifest_bytes)
            content["tokenizer"]["file"]["path"] = interim_path
            content.pop("checksum", None)
            interim = dump_json(content)
            self._destination.publish(interim, previous, last_files | {interim_path: tokenizer})
            previous = interim
            last_files = {path: tokenizer}
        if last_files or self._manifest_bytes != previous:
            self._destination.publish(self._manifest_bytes, previous, last_files)

    def delete_old(self) -> None:
        *old_files, their_list = self.deletions
        try:
            self._destination.delete(old_files, self._manifest_bytes)
            self._destination.delete([their_list], self._manifest_bytes)
        except StoreError as error:
            raise StoreError(
                f"{error}\nThe new dataset is whole, but old files remain. To delete them, run the "
                "same command again."
            ) from None
        print(f"Deleted {counted(len(old_files), 'old file')}.")
        if history := self._destination.history_note():
            print(f"wds-upload: {history}", file=sys.stderr)

    def _look_at_destination(self) -> None:
        self._store = self._destination.current()
        self._sizes = {file.path: file.size for file in self._store.list()} if self._store else {}

    def _read(self, path: str) -> bytes | None:
        return self._store.read_if_present(path) if self._store and path in self._sizes else None

    def _compare_files(self) -> None:
        for file in dict.fromkeys(self.manifest.files):
            # A name that holds a hash of the content needs no more than its size compared.
            if file.path not in self._sizes or _HASHED_NAME.search(file.path):
                if self._sizes.get(file.path) != file.size:
                    self._new_files.append(file)
            elif FileRef.of(file.path, self._read(file.path) or b"") != file:
                self._last_files[file.path] = read_file(self._source, file)

    def _check_previous(self, replace: bool) -> Manifest | None:
        """The other manifest that is there, if any. Only with `replace` may data be overwritten."""
        previous = None
        obstacle = None
        if self._previous_bytes is None:
            if any(_BUILD_PLAN.fullmatch(path) for path in self._sizes):
                obstacle = "an unfinished build"
            elif self._last_files:
                obstacle = f"another {next(iter(self._last_files))}"
        elif self._store and self._previous_bytes != self._manifest_bytes:
            try:
                previous = decode_manifest(self._store, self._previous_bytes)
                obstacle = _replaced_dataset(self.manifest, previous)
            except DatasetError:
                obstacle = f"a {MANIFEST_NAME} that is not of this format"
        if obstacle and not replace:
            url = self._destination.url
            raise DatasetError(f"{url} holds {obstacle}. Choose another place, or pass --replace.")
        return previous

    def _old_files(self, previous: Manifest | None) -> set[str]:
        """The files there that `previous` or a manifest before it named, and the new one not."""
        paths = set((self._read(OLD_FILES_LIST) or b"").decode(errors="replace").split())
        if previous:
            paths.update(file.path for file in previous.files)
            if previous.rejects and previous.rejects != self.manifest.rejects:
                paths.add(REJECTS_NAME)  # a build's copy of that file, for people
        in_use = {MANIFEST_NAME, CARD_NAME, *(file.path for file in self.manifest.files)}
        return paths.intersection(self._sizes) - in_use

    def _add_card(self, old_files: set[str]) -> None:
        """Choose the card, and warn of other shards there, which its pattern must not match."""
        tars = {p for p in self._sizes if p.startswith("shards/") and p.endswith(".tar")}
        strays = tars - {shard.tar.path for shard in self.manifest.shards} - set(self.deletions)
        old_card = self._read(CARD_NAME)
        url = self._destination.url
        card, warnings = choose_card(self._source, self.manifest, url, old_card, not strays)
        if card != old_card:
            self._last_files[CARD_NAME] = card
        if kept := strays & old_files:
            warnings.append(
                f"{counted(len(kept), 'old shard')} will stay there, "
                "until you upload with --replace and without --keep-old"
            )
        if unknown := strays - old_files:
            warnings.append(
                f"no {MANIFEST_NAME} named {counted(len(unknown), 'shard')} there, "
                f"such as {min(unknown)}: those are left alone"
            )
        for warning in warnings:
            print(f"wds-upload: {printable(warning)}", file=sys.stderr)


def _replaced_dataset(new: Manifest, old: Manifest) -> str | None:
    """The dataset that the upload would replace, in words. `None` if `new` only adds to it."""
    old_shards = {old.identity(shard) for shard in old.shards}
    new_shards = {new.identity(shard) for shard in new.shards}
    if old_shards <= new_shards and old.tokenizer.file.sha256 == new.tokenizer.file.sha256:
        return None
    if new_shards < old_shards:
        return f"a later version of this dataset, with {old.samples:,} samples to {new.samples:,}"
    return f"another dataset, of {old.samples:,} samples"


if __name__ == "__main__":
    sys.exit(main())
