"""FSDP2 on CPUs under torch 2.7, whose gloo sums gradients when it is asked for their mean."""

import torch
import torch.distributed as dist


def mend_averaging():
    """Average as NCCL and later versions do, for the rest of this process."""
    if torch.__version__ >= "2.8":
        return
    scatter = dist.reduce_scatter_tensor

    def reduce_scatter_tensor(output, input, op, group):
        assert op == dist.ReduceOp.AVG
        scatter(output, input / group.size(), group=group)

    dist.reduce_scatter_tensor = reduce_scatter_tensor
