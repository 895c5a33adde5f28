"""Flipping bits in samples, and one rank of a run that must get past them.

python -m tests.loader.damaging URL FOLDER STEPS
"""

import json
import sys
import tarfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from scripts.train_example import Toy
from wds_load import Dataset, Loader


def flip(folder, sample_id, where=0.5):
    """Flip a bit that far into the sample, or flip it back. Returns its shard."""
    for shard in Path(folder).rglob("*.tar"):
        with tarfile.open(shard) as archive:
            members = [member for member in archive if member.name == f"{sample_id}.msg"]
        for member in members:
            data = bytearray(shard.read_bytes())
            data[member.offset_data + int(where * (member.size - 1))] ^= 4
            shard.write_bytes(data)
            return shard
    raise KeyError(sample_id)


def train(url, folder, steps):
    """Go on from the checkpoint, for those many steps or to the end of the second epoch."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(Toy())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = Loader(Dataset(url, on_damage="skip", max_damaged=1), batch_size=1)
    checkpoint, log = folder / "checkpoint.pt", []
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        while loader.epoch < 2 and len(log) < steps:
            for batch in loader:
                text, visual = model(batch)
                loss = text / max(1, batch.update_text_targets)
                loss = loss + visual / max(1, batch.update_visual_targets)
                (loss * (not batch.repeated) * loader.world_size).backward()
                optimizer.step()
                optimizer.zero_grad()
                log.append((batch.epoch, [] if batch.repeated else batch.sample_ids))
                if len(log) == steps:
                    break
    report = {
        "log": log,
        "weights": sum(float(p.detach().double().sum()) for p in model.parameters()),
        "warnings": [str(w.message) for w in warned if "left out" in str(w.message)],
        "stats": loader.stats(),
    }
    (folder / f"{loader.rank}.json").write_text(json.dumps(report))
    if loader.rank == 0:
        torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, checkpoint)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
