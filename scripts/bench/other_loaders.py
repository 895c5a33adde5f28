"""Mosaic Streaming and Energon, which `bench_load.py --loaders mosaic energon` adds, from disk.

    pip install --no-deps mosaicml-streaming==0.13.0 Brotli python-snappy cramjam catalogue \\
        megatron-energon==7.4.1 filetype mfusepy multi-storage-client rapidyaml deprecation \\
        xattr wcmatch bracex lark prettytable wcwidth pyroute2
"""

import shutil
import sys
from pathlib import Path
from unittest.mock import MagicMock

import msgpack
import torch

# Mosaic's ready-made datasets want torchvision and an older transformers. None of them is used.
sys.modules.update({f"streaming.{name}": MagicMock() for name in ("multimodal", "text", "vision")})

from megatron import energon  # noqa: E402
from megatron.energon.epathlib import EPath  # noqa: E402
from megatron.energon.savable_loader import BasicDataLoader  # noqa: E402
from streaming import MDSWriter, StreamingDataset  # noqa: E402

from scripts.bench.loaders import PEER_SHARD_BYTES, collate, in_batches  # noqa: E402
from scripts.bench.workloads import BATCH  # noqa: E402


def write(folder, rows):
    """Energon indexes a copy of webdataset's shards."""
    columns = {name: type(value).__name__ for name, value in rows[0].items()}
    with MDSWriter(out=str(folder / "mosaic"), columns=columns, size_limit=PEER_SHARD_BYTES) as out:
        for row in rows:
            out.write(row)
    tars = shutil.copytree(folder / "webdataset", folder / "energon")
    names = sorted(file.name for file in tars.iterdir())
    energon.BaseWebdatasetFactory.prepare_dataset(
        EPath(tars), names, split_parts_ratio=[("train", 1.0)], workers=1
    )
    kind = "__module__: megatron.energon\n__class__: CrudeWebdataset\n"
    Path(tars, ".nv-meta", "dataset.yaml").write_text(kind)


def stock_mosaic(url, workers=0, ahead=None):
    dataset = StreamingDataset(local=url, shuffle=True, batch_size=BATCH, predownload=ahead)
    if not workers:
        return in_batches(dataset)
    options = {"num_workers": workers, "multiprocessing_context": "fork"}
    return torch.utils.data.DataLoader(dataset, BATCH, collate_fn=collate, **options)


@energon.stateless
def _cook(item):
    return msgpack.unpackb(item["bin"])


class _Encoder(energon.TaskEncoder):
    cookers, decoder = (energon.Cooker(_cook),), None

    @energon.stateless
    def batch(self, samples):
        return collate(samples)


def stock_energon(url, workers=0):
    dataset = energon.get_train_dataset(
        url,
        worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=workers),
        batch_size=BATCH,
        shuffle_buffer_size=1000,
        max_samples_per_sequence=None,
        task_encoder=_Encoder(),
        repeat=False,
    )
    # `get_loader` would also collect garbage every ten batches.
    return BasicDataLoader(dataset, gc_collect_every_n_steps=0, watchdog_timeout_seconds=None)


STOCK = {"mosaic": stock_mosaic, "energon": stock_energon}
