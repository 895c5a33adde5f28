"""The same captioned images in every container, each written by the tool that users have."""

import bz2
import csv
import gzip
import json
import lzma
import shutil
import subprocess
from functools import partial

import pyarrow as pa
import pyarrow.feather

from tests.making import picture, write_parquet
from tests.sources.reading import write_jsonl

CAPTIONS = ["007", 'a "red", round\ndoor', "café; 猫\tcat", "NA", " leading space", "null", "last"]
ROWS = [{"image": picture(32, 32, n), "caption": text} for n, text in enumerate(CAPTIONS)]
PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": partial(pa.compress, codec="zstd", asbytes=True),
}


def loose_images(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for number, row in enumerate(ROWS):
        (folder / f"{number}.png").write_bytes(row["image"])
    return [{"file_name": f"{n}.png", "caption": text} for n, text in enumerate(CAPTIONS)]


def parquet(folder):
    write_parquet(folder / "rows.parquet", ROWS)


def packed_jsonl(ending, folder):
    plain = write_jsonl(folder / "metadata.jsonl", loose_images(folder))
    (folder / f"metadata.jsonl.{ending}").write_bytes(PACKERS[ending](plain.read_bytes()))
    plain.unlink()


def table(name, dialect, folder):
    rows = loose_images(folder)
    with open(folder / name, "w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, rows[0], dialect=dialect)
        writer.writeheader()
        writer.writerows(rows)


def text_beside(folder):
    for row in loose_images(folder):
        (folder / row["file_name"]).with_suffix(".txt").write_text(row["caption"] + "\n", "utf-8")


def gnu_tar(name, folder):
    text_beside(folder / "loose")
    command = ["tar", "--sort=name", "-caf", folder / name, "-C", folder / "loose", "."]
    subprocess.run(command, check=True)
    shutil.rmtree(folder / "loose")


def img2dataset(folder):
    import webdataset

    folder.mkdir(parents=True, exist_ok=True)
    listed = []
    with open(folder / "00000.tar", "wb") as file, webdataset.TarWriter(file) as writer:
        for number, row in enumerate(ROWS):
            key, caption = f"{number:09}", row["caption"]
            notes = {"caption": caption, "url": "https://example.org/a.png", "key": key}
            notes |= {"status": "success", "error_message": None, "width": 32, "height": 32}
            notes |= {"original_width": 64, "original_height": 64, "exif": "{}", "sha256": "ab"}
            sample = {"png": row["image"], "txt": caption, "json": json.dumps(notes, indent=4)}
            writer.write({"__key__": key, **sample})
            listed.append(notes)
    write_parquet(folder / "00000.parquet", listed)
    (folder / "00000_stats.json").write_text(json.dumps({"count": 7, "successes": 7}, indent=4))


def saved_dataset(folder):
    import datasets

    features = datasets.Features(image=datasets.Image(), caption=datasets.Value("string"))
    rows = [row | {"image": {"bytes": row["image"], "path": None}} for row in ROWS]
    dataset = datasets.Dataset.from_list(rows, features)
    datasets.DatasetDict(train=dataset).save_to_disk(folder, num_shards={"train": 2})


def feather(folder):
    folder.mkdir(parents=True, exist_ok=True)
    rows = pa.Table.from_pylist(ROWS)
    rows = rows.set_column(1, "caption", rows["caption"].dictionary_encode())
    pa.feather.write_feather(rows, folder / "rows.feather", chunksize=2)


WRITERS = {
    **{f"jsonl.{ending}": partial(packed_jsonl, ending) for ending in PACKERS},
    "csv": partial(table, "metadata.csv", "excel"),
    "tsv": partial(table, "rows.tsv", "excel-tab"),
    "text beside": text_beside,
    "tar": partial(gnu_tar, "rows.tar"),
    "tar.gz": partial(gnu_tar, "rows.tar.gz"),
    "img2dataset": img2dataset,
    "save_to_disk": saved_dataset,
    "feather": feather,
}
