"""Small builds of every kind of sample, and datasets that lie with all their checksums right."""

import hashlib
import json
import tarfile
from types import SimpleNamespace

import msgpack
import numpy as np
import xxhash

from tests.making import build, picture
from wds_load.format.tar import END, make_member

INDEX_CODES = ("--encoder", "tests.inspector.datasets:grey_levels")
HOSTILE_TEXTS = (
    "</script><script>window.owned = 1</script><!--",
    '"><img src="x" onerror="window.owned = 1">',
    "../../escaped",
    "\x1b[31mred\x1b]0;title\x07\r\x9b2J\u202eback",
    "# *md* | `a`\n---\nkey: !!yaml ${data} $script",
)


def grey_levels():
    def load(device, dtype):
        return lambda images: [image[::32, ::32, 0].astype(np.int64) % 200 for image in images]

    return SimpleNamespace(position_pixels=32, codebook_size=200, version=1, load=load)


def build_rows(folder, files, *flags, model="builtin"):
    """From JSONL files, by name, whose rows may name a.png, b.png and c.jpg."""
    for name, rows in files.items():
        path = folder / "rows" / f"{name}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(map(json.dumps, rows)))
        (path.parent / "a.png").write_bytes(picture(64, 96, 1))
        (path.parent / "b.png").write_bytes(picture(96, 32, 2))
        (path.parent / "c.jpg").write_bytes(picture(64, 64, 3, "JPEG"))
    return build(folder / "rows", folder / "dataset", *flags, model=model)


def drawing(question, thought="let me draw", answer="done"):
    reply = [{"type": "reasoning", "text": thought}, {"type": "image", "image": "b.png"}, answer]
    asked = [{"type": "image", "image": "a.png"}, question]
    return {
        "messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": reply}]
    }


def build_kinds(folder, *flags):
    pairs = [
        {"prompt": "<image>which?", "chosen": "this" * n, "rejected": "no" * (9 - n)}
        for n in range(1, 8)
    ]
    files = {
        "trajectory/rows": [drawing("how?")],
        "pair/rows": [pair | {"images": ["c.jpg"]} for pair in pairs],
        "text/rows": [{"text": "A document,\nin two lines: naïve 漢字."}],
        "caption/rows": [
            {"image": "a.png", "caption": ["first", "second"]},
            {"image": "b.png", "caption": None},
        ],
        "edit/rows": [{"source": "a.png", "instruction": "turn it", "target": "c.jpg"}],
        "video/rows": [{"video": ["a.png", "a.png"], "caption": "still"}],
    }
    return build_rows(folder, files, *flags)


def hostile_rows():
    return [drawing(text, text, text) | {"topic": text, "id": text} for text in HOSTILE_TEXTS]


def manifest_of(dataset):
    return json.loads((dataset / "dataset.json").read_text())


def records_of(path):
    """A shard's samples, read with none of the project's code."""
    with tarfile.open(path) as archive:
        return [msgpack.unpackb(archive.extractfile(member).read()) for member in archive]


def packed(record):
    """As a build writes it, with wide lengths on three arrays: loaders then take a shortcut."""
    pieces = [msgpack.Packer().pack_map_header(len(record))]
    for key, value in record.items():
        wide = key in ("input_ids", "loss_spans", "codes") and isinstance(value, bytes)
        data = b"\xc6" + len(value).to_bytes(4, "big") + value if wide else msgpack.packb(value)
        pieces += (msgpack.packb(key), data)
    return b"".join(pieces)


def all_records(dataset):
    return [
        r for s in manifest_of(dataset)["shards"] for r in records_of(dataset / s["tar"]["path"])
    ]


def put(dataset, file, data):
    """Replace a file, and make its entry of a parsed manifest agree."""
    (dataset / file["path"]).write_bytes(data)
    file.update(size=len(data), sha256=hashlib.sha256(data).hexdigest())


def sealed(body):
    return body + xxhash.xxh3_64_digest(body)


def edit_table(dataset, file, change):
    """`change` edits a table's map in place."""
    content = msgpack.unpackb((dataset / file["path"]).read_bytes()[:-8])
    change(content)
    put(dataset, file, sealed(msgpack.packb(content)))


def set_cells(content, column, values, first=0):
    stored = content["columns"][column]
    cells = np.frombuffer(stored["data"], stored["type"]).astype("<u8")
    cells = cells if len(cells) else np.zeros(content["count"], "<u8")
    cells[first : first + len(values)] = values
    stored.update(type="<u8", data=cells.tobytes())


def save(dataset, manifest):
    (dataset / "dataset.json").write_text(json.dumps(manifest))


def replace_sample(dataset, change, shard=0):
    """Give a shard's first sample the bytes `change(record)`. Returns the sample's id."""
    manifest = manifest_of(dataset)
    entry = manifest["shards"][shard]
    records = records_of(dataset / entry["tar"]["path"])
    ids = [record["id"] for record in records]
    contents = [change(records[0]), *map(packed, records[1:])]
    members = list(map(make_member, ids, contents))
    put(dataset, entry["tar"], b"".join(members) + END)
    columns = {
        "size": list(map(len, contents)),
        "checksum": list(map(xxhash.xxh3_64_intdigest, members)),
        "offset": np.cumsum([512, *map(len, members[:-1])]),
    }
    before = sum(other["samples"] for other in manifest["shards"][:shard])
    for file, first in ((entry["index"], 0), (manifest["index"][0]["counts"], before)):

        def agree(content, first=first):
            for name in columns.keys() & content["columns"].keys():
                set_cells(content, name, columns[name], first)

        edit_table(dataset, file, agree)
    save(dataset, manifest)
    return ids[0]
