"""The dataset card: what `datasets` needs to open the shards, and what a reader wants to know.

Its last line is a hash of the rest, by which a later upload knows that nobody has edited it.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import yaml
from msgspec import inspect

from wds_load.errors import DatasetError
from wds_load.format.manifest import SPLITS, Manifest, Shard
from wds_load.format.record import StoredRecord
from wds_load.storage import Store, scheme_of
from wds_load.terminal import format_size, printable

CARD_NAME = "README.md"

_MAX_CARD_BYTES = 64 << 20
_DTYPES: dict[type, str] = {
    inspect.IntType: "int64",
    inspect.FloatType: "float64",
    inspect.StrType: "string",
    inspect.BytesType: "binary",
}
# All but letters, digits and the marks that mean nothing inside a line of Markdown.
_MARKUP = re.compile(r"[^\w ,./-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE)
_CHECKSUM_LINE = "<!-- wds-upload rewrites this card until it is edited: {} -->\n"


def choose_card(
    source: Store, manifest: Manifest, url: str, existing: bytes | None, by_pattern: bool
) -> tuple[bytes, list[str]]:
    """The card that the destination at `url` should have, and any warnings about it.

    An edited card may hold a licence, so the destination's comes first, and then the source's.
    """
    generated = write_card(manifest, url, by_pattern).encode()
    warnings = []
    if existing is not None and _is_edited(existing):
        card = existing
        warnings.append(f"{CARD_NAME} there has been edited, and is kept")
    else:
        card = _read_edited_card(source) or generated
    if card != generated and _configs(generated)[0] not in _configs(card):
        warnings.append(
            f"the edited {CARD_NAME}'s `configs` do not name these shards, which `datasets` needs. "
            "Move it away and upload again to get a new card."
        )
    return card, warnings


def write_card(manifest: Manifest, url: str, by_pattern: bool) -> str:
    """The text of a generated card.

    `by_pattern` names the shards by a glob, which stays right after an append, in an edited card
    too, but matches any stray shard.
    """
    by_split = {}
    for split in SPLITS:
        if shards := [shard for shard in manifest.shards if shard.split == split]:
            by_split[split] = shards
    data_files = [
        {"split": split, "path": _shard_paths(split, shards, by_pattern)}
        for split, shards in by_split.items()
    ]
    # Undeclared, the features are guessed from five samples, and an empty list among them is fatal.
    columns = {"msg": StoredRecord, "__key__": str, "__url__": str}
    features = [_feature(name, inspect.type_info(kind)) for name, kind in columns.items()]
    header = {
        "tags": ["webdataset", "wds-interleaved"],
        "configs": [{"config_name": "default", "data_files": data_files}],
        "dataset_info": {"features": features},
    }
    location = json.dumps(url if scheme_of(url) else "path/to/this/folder")
    first_split = next(iter(by_split), "train")
    layout_rows = [
        (name, json.dumps(value, ensure_ascii=False)) for name, value in manifest.layout.items()
    ]
    text = f"""---
{yaml.safe_dump(header, sort_keys=False)}---

# Interleaved text and images, tokenized

{manifest.samples:,} samples in {len(manifest.shards):,} WebDataset shards, made with \
wds-interleaved. Each is one msgpack map of token ids, loss spans and image codes.

```python
from wds_load import Loader

for batch in Loader({location}, split="{first_split}", batch_size=8):
    print(batch.input_ids.shape)
```

`datasets.load_dataset` gives the same samples undecoded, in the column `msg`.

## Counts

{_table(("Split", "Task", "Samples", "Tokens", "Image positions", "Size"), _count_rows(by_split))}

## Model

{_table(("Property", "Value"), _model_rows(manifest))}

## Layout

{_table(("Setting", "Value"), layout_rows)}

"""
    return text + _checksum_line(text.encode())


def _checksum_line(text: bytes) -> str:
    return _CHECKSUM_LINE.format(hashlib.sha256(text).hexdigest()[:16])


def _is_edited(card: bytes) -> bool:
    last_line = card.rfind(b"<!--")
    return card[last_line:] != _checksum_line(card[:last_line]).encode()


def _read_edited_card(store: Store) -> bytes | None:
    try:
        card = store.read(CARD_NAME, _MAX_CARD_BYTES)
    except DatasetError:
        # Where listing is forbidden, a server answers for an absent file as for a private one.
        return None
    return card if _is_edited(card) else None


def _configs(card: bytes) -> list[Any]:
    """The `configs` of a card's YAML header, which name the shards. Empty if there are none."""
    try:
        configs = next(yaml.safe_load_all(card))["configs"]
    except (yaml.YAMLError, StopIteration, TypeError, KeyError):
        return []
    return configs if isinstance(configs, list) else []


def _shard_paths(split: str, shards: Sequence[Shard], by_pattern: bool) -> list[str]:
    paths = [shard.tar.path for shard in shards]
    all_match = all(re.fullmatch(rf"shards/{split}/[^/]+/[^/]+\.tar", path) for path in paths)
    return [f"shards/{split}/*/*.tar"] if by_pattern and all_match else paths


def _feature(name: str, kind: inspect.Type) -> dict[str, Any]:
    """A field, in the form in which a card declares it to `datasets`."""
    if isinstance(kind, inspect.StructType):
        return {"name": name, "struct": [_feature(each.name, each.type) for each in kind.fields]}
    if isinstance(kind, inspect.ListType):
        item = _feature(name, kind.item_type)
        return {"name": name, "list": item.get("struct") or item["dtype"]}
    return {"name": name, "dtype": _DTYPES[type(kind)]}


def _count_rows(by_split: dict[str, list[Shard]]) -> Iterable[Sequence[str]]:
    for split, split_shards in by_split.items():
        by_task = defaultdict(list)
        for shard in split_shards:
            by_task[shard.task].append(shard)
        for task, shards in sorted(by_task.items()):
            samples = sum(shard.samples for shard in shards)
            tokens = sum(shard.tokens for shard in shards)
            positions = sum(shard.positions for shard in shards)
            size = sum(shard.tar.size for shard in shards)
            yield split, task, f"{samples:,}", f"{tokens:,}", f"{positions:,}", format_size(size)


def _model_rows(manifest: Manifest) -> Iterable[Sequence[str]]:
    vision = manifest.vision
    return (
        ("Model", manifest.model),
        ("Vocabulary", f"{manifest.tokenizer.vocab_size:,} tokens, in tokenizer.json"),
        ("Image encoder", vision.encoder),
        ("Codes of a position", f"{vision.codes.type} {list(vision.codes.shape)}"),
        ("Side of a position", f"{vision.geometry.step} pixels"),
    )


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings)]
    lines += [[_escape_markdown(cell) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escape_markdown(text: str) -> str:
    return _MARKUP.sub(lambda mark: f"&#{ord(mark[0])};", printable(text))
