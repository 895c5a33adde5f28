"""`wds-upload DATASET DESTINATION`: the command, and its plan of which files to send."""

import argparse
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from wds_build.upload.card import CARD_NAME, choose_card
from wds_build.upload.destinations import (
    Destination,
    HubDestination,
    StoreDestination,
    read_if_present,
)
from wds_load.errors import DatasetError, UsageError
from wds_load.format import PACKAGE_VERSION
from wds_load.format.manifest import MANIFEST_NAME, FileRef, Manifest
from wds_load.format.progress import BUILD_FOLDER
from wds_load.index.dataset_files import decode_manifest, read_file
from wds_load.storage import Store, open_store
from wds_load.storage.hub import BucketStore, HubStore
from wds_load.storage.ranged import WebStore
from wds_load.terminal import Progress, counted, format_size, positive, printable, run_command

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

_HASHED_NAME = re.compile(r"[0-9a-f]{20}")
_BUILD_PLAN = re.compile(rf"{BUILD_FOLDER}/\d+/plan\.json")


@dataclass(frozen=True)
class _Contents:
    """What a destination holds. `store` is `None` if it does not exist yet."""

    store: Store | None
    sizes: Mapping[str, int]

    @classmethod
    def of(cls, destination: Destination) -> "_Contents":
        store = destination.current()
        return cls(store, {file.path: file.size for file in store.list()} if store else {})

    def read(self, path: str) -> bytes | None:
        return read_if_present(self.store, path) if self.store and path in self.sizes else None


@dataclass(frozen=True)
class _UploadPlan:
    manifest: Manifest
    #: The source's `dataset.json`, byte for byte, and the destination's.
    manifest_bytes: bytes
    previous_bytes: bytes | None
    #: Files that no dataset at the destination can be using under the same name.
    new_files: Sequence[FileRef]
    #: Files that replace others, and so go at the last moment: the card, a tokenizer.
    last_files: Mapping[str, bytes]
    warnings: Sequence[str]

    @property
    def transfers(self) -> list[tuple[str, int]]:
        """Each path and size, in the order of sending."""
        transfers = [(file.path, file.size) for file in self.new_files]
        transfers += [(path, len(data)) for path, data in self.last_files.items()]
        if self.manifest_bytes != self.previous_bytes:
            transfers.append((MANIFEST_NAME, len(self.manifest_bytes)))
        return transfers


def main(arguments: Sequence[str] | None = None) -> int:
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
    add("--replace", action="store_true", help="take the place of another dataset; its shards stay")
    add("--public", action="store_true", help="make a new Hub repository public")
    add("--jobs", type=positive, default=8, metavar="N", help="files under way at once (default 8)")
    add("--version", action="version", version=f"%(prog)s {PACKAGE_VERSION}")
    flags = parser.parse_args(arguments)
    return run_command("wds-upload", lambda: _run(flags))


def _run(flags: argparse.Namespace) -> None:
    if not flags.dataset or not flags.destination:
        raise UsageError("DATASET or DESTINATION is empty; write . for the current folder")
    source = open_store(flags.dataset)
    destination = _open_destination(flags.destination, flags.jobs, flags.public)
    plan = _plan_upload(source, destination, flags.replace)
    for warning in plan.warnings:
        print(f"wds-upload: {warning}", file=sys.stderr)

    transfers = plan.transfers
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
        _upload(plan, source, destination)
        print(f"Sent {amount}. {url} holds {plan.manifest.samples:,} samples.")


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


def _plan_upload(source: Store, destination: Destination, replace: bool) -> _UploadPlan:
    """Decide what to send, writing nothing. Refuses to overwrite other data unless `replace`."""
    existing = _Contents.of(destination)
    manifest_bytes = read_if_present(source, MANIFEST_NAME)
    if manifest_bytes is None:
        raise DatasetError(
            f"{source.url} has no {MANIFEST_NAME}, so there is no finished dataset to send: "
            "check the path, or run its build again"
        )
    manifest = decode_manifest(source, manifest_bytes)

    new_files = []
    last_files = {}
    for file in dict.fromkeys(manifest.files):
        # A name that holds a hash of the content needs no more than its size compared.
        if file.path not in existing.sizes or _HASHED_NAME.search(file.path):
            if existing.sizes.get(file.path) != file.size:
                new_files.append(file)
        elif FileRef.of(file.path, existing.read(file.path) or b"") != file:
            last_files[file.path] = read_file(source, file)

    previous_bytes = existing.read(MANIFEST_NAME)
    obstacle = None
    if previous_bytes is None:
        if any(_BUILD_PLAN.fullmatch(path) for path in existing.sizes):
            obstacle = "an unfinished build"
        elif last_files:
            obstacle = f"another {next(iter(last_files))}"
    elif existing.store and previous_bytes != manifest_bytes:
        obstacle = _replaced_dataset(manifest, existing.store, previous_bytes)
    if obstacle and not replace:
        raise DatasetError(
            f"{destination.url} holds {obstacle}. Choose another place, or pass --replace."
        )

    tars = {path for path in existing.sizes if path.startswith("shards/") and path.endswith(".tar")}
    strays = len(tars - {shard.tar.path for shard in manifest.shards})
    old_card = existing.read(CARD_NAME)
    card, warnings = choose_card(source, manifest, destination.url, old_card, by_pattern=not strays)
    if card != old_card:
        last_files[CARD_NAME] = card
    if strays:
        warnings.insert(0, f"{strays} shards there are not of this dataset; they are left alone")
    return _UploadPlan(manifest, manifest_bytes, previous_bytes, new_files, last_files, warnings)


def _replaced_dataset(new: Manifest, store: Store, old_bytes: bytes) -> str | None:
    """The dataset that the upload would replace, in words. `None` if `new` only adds to it."""
    try:
        old = decode_manifest(store, old_bytes)
    except DatasetError:
        return f"a {MANIFEST_NAME} that is not of this format"
    old_shards = {old.identity(shard) for shard in old.shards}
    new_shards = {new.identity(shard) for shard in new.shards}
    if old_shards <= new_shards and old.tokenizer.file == new.tokenizer.file:
        return None
    if new_shards < old_shards:
        return f"a later version of this dataset, with {old.samples:,} samples to {new.samples:,}"
    return f"another dataset, of {old.samples:,} samples"


def _upload(plan: _UploadPlan, source: Store, destination: Destination) -> None:
    with Progress(sum(file.size for file in plan.new_files), "bytes") as progress:
        destination.send(source, plan.new_files, progress.update)
    arrived = _Contents.of(destination).sizes
    for file in plan.manifest.files:
        if file.path not in plan.last_files and arrived.get(file.path) != file.size:
            raise DatasetError(
                f"{file.path} did not arrive at {destination.url}, so nothing was published. "
                "Something deletes files there or, on the Hub, a .gitignore excludes them."
            )
    if plan.last_files or plan.manifest_bytes != plan.previous_bytes:
        destination.publish(plan.manifest_bytes, plan.previous_bytes, plan.last_files)


if __name__ == "__main__":
    sys.exit(main())
