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

from wds_load.format.manifest import SPLITS, Manifest, Shard
from wds_load.format.record import FIELDS
from wds_load.storage import scheme_of
from wds_load.terminal import format_size, printable

CARD_NAME = "README.md"

_DTYPES = {int: "int64", float: "float64", str: "string", bytes: "binary"}
# All but letters, digits and the marks that mean nothing inside a line of Markdown.
_MARKUP = re.compile(r"[^\w ,./-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE)
_SEAL = "<!-- wds-upload rewrites this card until it is edited: {} -->\n"


def write_card(manifest: Manifest, url: str, by_pattern: bool) -> str:
    """The card's text.

    `by_pattern` names the shards by a glob, which stays right after an append, in an edited card
    too, but matches any stray shard.
    """
    splits = {name: [s for s in manifest.shards if s.split == name] for name in SPLITS}
    splits = {name: shards for name, shards in splits.items() if shards}
    files = [{"split": name, "path": _paths(name, s, by_pattern)} for name, s in splits.items()]
    # Undeclared, the features are guessed from five samples, and an empty list among them is fatal.
    columns = {"msg": FIELDS, "__key__": str, "__url__": str}
    header = {
        "tags": ["webdataset", "wds-interleaved"],
        "configs": [{"config_name": "default", "data_files": files}],
        "dataset_info": {"features": _features(columns)},
    }
    place = json.dumps(url if scheme_of(url) else "path/to/this/folder")
    first = next(iter(splits), "train")
    layout = [(k, json.dumps(value, ensure_ascii=False)) for k, value in manifest.layout.items()]
    text = f"""---
{yaml.safe_dump(header, sort_keys=False)}---

# Interleaved text and images, tokenized

{manifest.samples:,} samples in {len(manifest.shards):,} WebDataset shards, made with \
wds-interleaved. Each is one msgpack map of token ids, loss spans and image codes.

```python
from wds_load import Loader

for batch in Loader({place}, split="{first}", batch_size=8):
    print(batch.input_ids.shape)
```

`datasets.load_dataset` gives the same samples undecoded, in the column `msg`.

## Counts

{_table(("Split", "Task", "Samples", "Tokens", "Image positions", "Size"), _counts(splits))}

## Model

{_table(("Property", "Value"), _model(manifest))}

## Layout

{_table(("Setting", "Value"), layout)}

"""
    return text + _seal(text.encode())


def is_untouched(card: bytes) -> bool:
    start = card.rfind(b"<!--")
    return card[start:] == _seal(card[:start]).encode()


def lists_same_files(card: bytes, other: bytes) -> bool:
    def configs(data: bytes) -> Any:
        try:
            return next(yaml.safe_load_all(data))["configs"]
        except (yaml.YAMLError, StopIteration, TypeError, KeyError):
            return []

    found = configs(card)
    return isinstance(found, list) and configs(other)[0] in found


def _seal(text: bytes) -> str:
    return _SEAL.format(hashlib.sha256(text).hexdigest()[:16])


def _paths(split: str, shards: Sequence[Shard], by_pattern: bool) -> list[str]:
    paths = [shard.tar.path for shard in shards]
    regular = all(re.fullmatch(rf"shards/{split}/[^/]+/[^/]+\.tar", path) for path in paths)
    return [f"shards/{split}/*/*.tar"] if by_pattern and regular else paths


def _features(fields: dict[str, Any]) -> list[dict[str, Any]]:
    def describe(kind: Any) -> dict[str, Any]:
        if isinstance(kind, dict):
            return {"struct": _features(kind)}
        if isinstance(kind, list):
            (item,) = kind
            return {"list": _features(item) if isinstance(item, dict) else _DTYPES[item]}
        return {"dtype": _DTYPES[kind]}

    return [{"name": name, **describe(kind)} for name, kind in fields.items()]


def _counts(splits: dict[str, list[Shard]]) -> Iterable[Sequence[str]]:
    for split, shards in splits.items():
        tasks = defaultdict(list)
        for shard in shards:
            tasks[shard.task].append(shard)
        for task, own in sorted(tasks.items()):
            sums = (
                sum(getattr(s, name) for s in own) for name in ("samples", "tokens", "positions")
            )
            size = format_size(sum(shard.tar.size for shard in own))
            yield (split, task, *(f"{total:,}" for total in sums), size)


def _model(manifest: Manifest) -> Iterable[Sequence[str]]:
    vision = manifest.vision
    return (
        ("Model", manifest.model),
        ("Vocabulary", f"{manifest.tokenizer.vocab_size:,} tokens, in tokenizer.json"),
        ("Image encoder", vision.encoder),
        ("Codes of a position", f"{vision.codes.type} {list(vision.codes.shape)}"),
        ("Side of a position", f"{vision.geometry.step} pixels"),
    )


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *([_plain(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _plain(text: str) -> str:
    return _MARKUP.sub(lambda mark: f"&#{ord(mark[0])};", printable(text))
