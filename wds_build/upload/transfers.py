"""Planning an upload: which files to send, and whether they would replace another dataset."""

import hashlib
import re
from dataclasses import dataclass

from wds_build.upload.card import CARD_NAME, is_untouched, lists_same_files, write_card
from wds_build.upload.destination import read_if_there
from wds_load.errors import DatasetError
from wds_load.format.manifest import MANIFEST_NAME, FileRef, Manifest
from wds_load.format.progress import BUILD_FOLDER
from wds_load.index.dataset_files import decode_manifest, read_file
from wds_load.storage import Store

_MAX_CARD_BYTES = 64 << 20
_HASHED_NAME = re.compile(r"[0-9a-f]{20}")
_BUILD_PLAN = re.compile(rf"{BUILD_FOLDER}/\d+/plan\.json")


@dataclass(frozen=True)
class UploadPlan:
    manifest: Manifest
    #: The source's manifest, byte for byte, and the destination's.
    content: bytes
    before: bytes | None
    #: Files that no dataset at the destination can be using under the same name.
    files: tuple[FileRef, ...]
    #: Files that replace others, so that they go at the last moment: the card, a tokenizer.
    last: dict[str, bytes]
    notes: tuple[str, ...]

    @property
    def publishes(self) -> bool:
        return bool(self.last) or self.content != self.before

    @property
    def transfers(self) -> list[tuple[str, int]]:
        """Each path and size, in the order of sending."""
        last = self.last | ({MANIFEST_NAME: self.content} if self.content != self.before else {})
        return [(f.path, f.size) for f in self.files] + [(p, len(d)) for p, d in last.items()]


def plan_upload(source: Store, there: Store | None, url: str, replace: bool) -> UploadPlan:
    """Plan without writing. `there` reads the destination at `url`, and is None if that is new."""
    content = read_if_there(source, MANIFEST_NAME)
    if content is None:
        raise DatasetError(
            f"{source.url} has no {MANIFEST_NAME}, so there is no finished dataset to send: "
            "check the path, or run its build again"
        )
    manifest = decode_manifest(source, content)
    sizes = {file.path: file.size for file in there.list()} if there else {}

    def held(path: str) -> bytes | None:
        return read_if_there(there, path) if there and path in sizes else None

    before = held(MANIFEST_NAME)
    obstacle = (
        _obstacle(manifest, there, before)
        if there and before is not None and before != content
        else None
    )
    if before is None and any(map(_BUILD_PLAN.fullmatch, sizes)):
        obstacle = "an unfinished build"

    files, last = [], {}
    for file in dict.fromkeys(manifest.files):
        if file.path not in sizes or _HASHED_NAME.search(file.path):
            if sizes.get(file.path) != file.size:
                files.append(file)
        elif hashlib.sha256(held(file.path) or b"").hexdigest() != file.sha256:
            last[file.path] = read_file(source, file)
            if before is None:
                obstacle = obstacle or f"another {file.path}"
    if obstacle and not replace:
        raise DatasetError(f"{url} holds {obstacle}. Choose another place, or pass --replace.")

    notes = []
    ours = {file.path for file in manifest.files}
    strays = [p for p in sizes if p.startswith("shards/") and p.endswith(".tar") and p not in ours]
    if strays:
        notes.append(f"{len(strays)} shards there are not of this dataset; they are left alone")
    fresh, old_card = write_card(manifest, url, by_pattern=not strays).encode(), held(CARD_NAME)
    if old_card is not None and not is_untouched(old_card):
        card = old_card
        notes.append(f"{CARD_NAME} there has been edited, and is kept")
    else:
        card = _edited_card(source) or fresh
    if card != fresh and not lists_same_files(card, fresh):
        notes.append(
            f"the edited {CARD_NAME}'s `configs` do not name these shards, which `datasets` needs. "
            "Move it away and upload again to get a new card."
        )
    if card != old_card:
        last[CARD_NAME] = card
    return UploadPlan(manifest, content, before, tuple(files), last, tuple(notes))


def _edited_card(source: Store) -> bytes | None:
    """The source's card if someone has edited it, since it may then hold a licence."""
    try:
        card = source.read(CARD_NAME, _MAX_CARD_BYTES)
    except DatasetError:
        # Where listing is forbidden, a server answers for an absent file as for a private one.
        return None
    return None if is_untouched(card) else card


def _obstacle(new: Manifest, there: Store, before: bytes) -> str | None:
    """Describe the dataset that the upload would replace. None if the new one only adds to it."""
    try:
        old = decode_manifest(there, before)
    except DatasetError:
        return f"a {MANIFEST_NAME} that is not of this format"
    theirs, ours = ({*map(each.identity, each.shards)} for each in (old, new))
    if theirs <= ours and old.tokenizer.file == new.tokenizer.file:
        return None
    if ours < theirs:
        return f"a later version of this dataset, with {old.samples:,} samples to {new.samples:,}"
    return f"another dataset, of {old.samples:,} samples"
