"""Index codes written into `input_ids`, for models with one vocabulary."""

from dataclasses import replace

from wds_load.format.codes import CodeSpec
from wds_load.format.record import TokenSequence
from wds_load.format.sample import payload_mask


def inline_codes(
    laid: TokenSequence, codes: bytes, spec: CodeSpec, offset: int | None
) -> TokenSequence:
    """Replace each placeholder by its code plus `offset`. With no offset, change nothing."""
    if offset is None or not laid.images:
        return laid
    values = spec.unpack(spec.view(codes, laid.images[-1].code_span.end)).ravel() + offset
    input_ids = laid.input_ids.copy()
    input_ids[payload_mask(laid.images, len(input_ids))] = values
    return replace(laid, input_ids=input_ids)
