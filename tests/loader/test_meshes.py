"""Real `DeviceMesh`es of eight ranks, over torch's process group that sends nothing."""

import pickle
from contextlib import contextmanager

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from wds_load import Loader, Mixture
from wds_load.errors import UsageError


@contextmanager
def mesh_of(rank, shape, names):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=8)
    try:
        yield init_device_mesh("cpu", shape, mesh_dim_names=names)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("shape", "names", "ranks"),
    [
        ((8,), None, [0, 1, 2, 3, 4, 5, 6, 7]),
        ((4, 2), ("dp", "tp"), [0, 0, 1, 1, 2, 2, 3, 3]),
        ((2, 2, 2), ("dp_replicate", "cp", "dp_shard"), [0, 1, 0, 1, 2, 3, 2, 3]),
        ((2, 4), ("pp", "tp"), [0] * 8),
    ],
)
def test_the_rank_is_the_data_parallel_one(cot, shape, names, ranks):
    for process, rank in enumerate(ranks):
        with mesh_of(process, shape, names) as mesh:
            loader = pickle.loads(pickle.dumps(Loader(cot, mesh=mesh)))
            assert (loader.rank, loader.world_size) == (rank, max(ranks) + 1)


def test_a_slice_and_a_mixture_load_that_ranks_batches(cot):
    with mesh_of(5, (4, 2), ("dp", "tp")) as mesh:
        for make in (
            lambda **at: Loader(cot, **at),
            lambda **at: Mixture({"a": cot}, {"a": 1}, **at),
        ):
            made, given = make(mesh=mesh["dp"]), make(rank=2, world_size=4)
            assert next(iter(made)).sample_ids == next(iter(given)).sample_ids


def test_a_mesh_that_leaves_a_doubt_is_refused(cot):
    with mesh_of(5, (2, 2, 2), ("dp", "ep", "tp")) as mesh:
        for given, message in [
            ({"mesh": mesh}, "named 'ep'"),
            ({"mesh": mesh["tp"]}, "has only tp"),
            ({"mesh": mesh["dp"], "rank": 0}, "leave those two out"),
            ({"mesh": (2, 4)}, "give a DeviceMesh"),
        ]:
            with pytest.raises(UsageError, match=message):
                Loader(cot, **given)
