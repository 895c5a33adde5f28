"""What UniAR's bit loss needs from a batch, whatever the number of images in each row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from wds_load.batch.batch import Batch
from wds_load.errors import DatasetError


@dataclass(frozen=True)
class UniARInputs:
    """`hidden[rows, columns]` predicts `target_bits`, one for one."""

    #: int64 `[positions, 4, 4]`, of all images: what UniAR's visual decoder takes.
    code_indices: Tensor
    #: uint8 `[positions, 4, 4, 64]`, of all images: what `bsq_indices_to_features` takes.
    code_bits: Tensor
    #: bool `[rows, length]`: where those positions are, in order.
    image_mask: Tensor
    #: int64 `[generated]`: the place before each generated position.
    rows: Tensor
    columns: Tensor
    #: int64 `[generated, 4, 4, 64]`.
    target_bits: Tensor
    #: What to multiply the loss by: 0 for a repeated batch, else 1.
    weight: float


def uniar_inputs(batch: Batch) -> UniARInputs:
    """A batch's codes and targets, on its device. It may be padded, bucketed or packed."""
    spec = batch.code_spec
    if spec.type != "bits" or spec.shape[-1] > 64:
        raise DatasetError(
            f"UniAR takes codes of up to 64 bits, and these are {spec.type} of shape {spec.shape}: "
            "build the dataset with a UniAR checkpoint as --model, and without --vision pixels"
        )
    bits = batch.visual_codes
    rows, columns = batch.generated_sequence_mask.nonzero(as_tuple=True)
    return UniARInputs(
        code_indices=_indices(batch.visual_codes_packed, spec.shape[-1]),
        code_bits=bits,
        image_mask=batch.image_sequence_mask,
        rows=rows,
        columns=columns - 1,
        target_bits=bits[batch.generated_flat_mask].long(),
        weight=float(not batch.repeated),
    )


def _indices(packed: Tensor, width: int) -> Tensor:
    """Packed bits as integers. The first bit is the highest, which with 64 bits is the sign."""
    indices = torch.zeros(packed.shape[:-1], dtype=torch.int64, device=packed.device)
    for place, byte in enumerate(packed.unbind(-1)):
        used = min(8, width - 8 * place)
        indices = (indices << used) | (byte >> (8 - used))
    return indices
