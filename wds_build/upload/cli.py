"""`wds-upload DATASET DESTINATION`."""

import argparse
import sys
from collections.abc import Sequence

from wds_build.upload.destination import Destination, StoreDestination
from wds_build.upload.transfers import UploadPlan, plan_upload
from wds_load.errors import DatasetError, UsageError
from wds_load.storage import Store, open_store
from wds_load.storage.hub import HubStore
from wds_load.storage.hub_bucket import BucketStore
from wds_load.storage.web import WebStore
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
    flags = parser.parse_args(arguments)
    return run_command("wds-upload", lambda: _run(flags))


def _run(flags: argparse.Namespace) -> None:
    if not flags.dataset or not flags.destination:
        raise UsageError("DATASET or DESTINATION is empty; write . for the current folder")
    source, destination = open_store(flags.dataset), _open_destination(flags)
    plan = plan_upload(source, destination.look(), destination.url, flags.replace)
    for note in plan.notes:
        print(f"wds-upload: {note}", file=sys.stderr)
    transfers, url = plan.transfers, printable(destination.url)
    amount = f"{counted(len(transfers), 'file')} ({format_size(sum(n for _, n in transfers))})"
    if not transfers:
        print(f"{url} is up to date.")
    elif flags.dry_run:
        for path, size in transfers:
            print(f"{format_size(size):>9}  {path}")
        print(f"Would send {amount} to {url}.")
    else:
        _upload(plan, source, destination)
        print(f"Sent {amount}. {url} holds {plan.manifest.samples:,} samples.")


def _open_destination(flags: argparse.Namespace) -> Destination:
    store = open_store(flags.destination)
    if isinstance(store, WebStore | BucketStore):
        raise UsageError(
            f"{store.url} is read only: give s3://, hf://datasets/OWNER/NAME or a folder"
        )
    if isinstance(store, HubStore):
        from wds_build.upload.hub import HubDestination

        return HubDestination(store, flags.jobs, flags.public)
    if flags.public:
        raise UsageError("--public is for a new repository on the Hub; a bucket has its own policy")
    return StoreDestination(store, flags.jobs)


def _upload(plan: UploadPlan, source: Store, destination: Destination) -> None:
    destination.create()
    with Progress(sum(file.size for file in plan.files), "bytes") as progress:
        destination.send(source, plan.files, progress.update)
    there = destination.look()
    sizes = {file.path: file.size for file in there.list()} if there else {}
    for file in plan.manifest.files:
        if file.path not in plan.last and sizes.get(file.path) != file.size:
            raise DatasetError(
                f"{file.path} did not arrive at {destination.url}, so nothing was published. "
                "Something deletes files there or, on the Hub, a .gitignore excludes them."
            )
    if plan.publishes:
        destination.publish(plan.content, plan.before, plan.last)
