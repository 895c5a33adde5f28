"""The peers of `build_commands.py`. Each is a command that imports only what it needs.

    python -m scripts.bench.build_peers SOURCE OUT NAME ARGUMENTS...

Each prints the number of rows that it made, as JSON.
"""

import io
import json
import os
import sys
import time
from functools import partial


def map_chats(source, out, model, processes):
    """Ids alone, with no mask of the answers: SmolLM2's template does not mark them."""
    import datasets
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)

    def tokenise(rows):
        # Faster than letting `apply_chat_template` tokenise, which also finds offsets and masks.
        texts = tokenizer.apply_chat_template(rows["messages"], tokenize=False)
        encodings = tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return {"input_ids": [encoding.ids for encoding in encodings]}

    chats = datasets.Dataset.from_parquet(source, cache_dir=out)
    many = int(processes) if int(processes) > 1 else None
    made = chats.map(tokenise, batched=True, num_proc=many, remove_columns="messages")
    return {"rows": len(made)}


def encode(source, out, model):
    import pyarrow.parquet as pq
    from tokenizers import Tokenizer

    texts = pq.read_table(source)["text"].to_pylist()
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    wall, cpu = time.perf_counter(), time.process_time()
    rows = sum(len(tokenizer.encode_batch(texts[n : n + 1000])) for n in range(0, len(texts), 1000))
    return {"rows": rows, "wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


def _shrunk(long_edge, row):
    from PIL import Image, ImageOps

    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(row["image"]["bytes"]))).convert("RGB")
    size = [round(side * long_edge / max(picture.size) / 32) * 32 for side in picture.size]
    file = io.BytesIO()
    picture.resize(size, Image.Resampling.BICUBIC).save(file, "JPEG", quality=95)
    return {"jpg": file.getvalue(), "txt": row["caption"]}


def write_shards(source, out, long_edge, kind, workers):
    from multiprocessing.pool import Pool, ThreadPool

    import pyarrow.parquet as pq
    import webdataset

    os.mkdir(out)
    rows = (row for batch in pq.ParquetFile(source).iter_batches(50) for row in batch.to_pylist())
    with (
        (ThreadPool if kind == "threads" else Pool)(int(workers)) as pool,
        webdataset.ShardWriter(f"{out}/%05d.tar", maxsize=256e6, verbose=0) as writer,
    ):
        for number, sample in enumerate(pool.imap(partial(_shrunk, int(long_edge)), rows, 4)):
            writer.write({"__key__": f"{number:09}", **sample})
    return {"rows": writer.total}


if __name__ == "__main__":
    source, out, name, *arguments = sys.argv[1:]
    print(json.dumps(globals()[name](source, out, *arguments)))
