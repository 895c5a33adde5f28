"""Generating replies of text and images with UniAR, from prompts that have codes alone.

UniAR has one generator for text (`generate`) and one for an image (`generate_visual`). They are
called in turn, each on all the sequences that need it, until every sequence has ended.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from wds_load.adapters.model_checks import check_model
from wds_load.adapters.uniar import check_codes, find_uniar, uniar_from_codes
from wds_load.batch.batch import Batch
from wds_load.errors import UsageError
from wds_load.layout.settings import LayoutSettings

#: An image's rows and columns of positions.
GridSize = tuple[int, int]


@dataclass(frozen=True)
class UniARReply:
    """What the model generated after one prompt."""

    #: As a sample has them: with its end token, and a placeholder for each position of an image.
    input_ids: list[int]
    #: int64 `[rows, cols, 4, 4, 64]` each: the bits of the images that it drew.
    images: list[Tensor]


@dataclass
class _Sequence:
    """A prompt and its reply so far."""

    ids: list[int]
    #: The bits of given and drawn images alike.
    images: list[Tensor]
    #: Rotary positions `[3, tokens]`, on the model's device.
    positions: Tensor
    max_length: int
    ended: bool = False
    #: The text that was generated last, which may announce an image's size.
    last_text: list[int] = field(default_factory=list)

    @property
    def tokens_left(self) -> int:
        return 0 if self.ended else self.max_length - len(self.ids)

    def extend(self, ids: list[int], offsets: Tensor | None = None) -> None:
        """Append tokens. `offsets` `[3, tokens]` are an image's positions; text counts up."""
        if offsets is None:
            offsets = torch.arange(len(ids)).expand(3, -1)
        added = offsets.to(self.positions.device) + self.positions.max() + 1
        self.ids += ids
        self.positions = torch.cat([self.positions, added], 1)


class _PaddedInputs(NamedTuple):
    """Sequences padded on the left. `bits` and `grids` are `None` if they have no image."""

    ids: Tensor
    mask: Tensor
    bits: Tensor | None
    grids: Tensor | None


def uniar_generate(
    model: nn.Module,
    prompts: Batch,
    tokenizer: Any,
    *,
    max_new_tokens: int = 4096,
    image_temperature: float = 1.0,
    scaffold: str = LayoutSettings.scaffold,
    grid: GridSize = (30, 30),
    **text_options: Any,
) -> list[UniARReply]:
    """Continue `batch.prompts()`, drawing an image wherever the model opens one.

    An image has the size that the model announces in `scaffold`, or else `grid`. Its positions
    count towards `max_new_tokens`, and one that does not fit ends the reply. `text_options` go to
    the model's `generate`.
    """
    uniar = find_uniar(model)
    check_codes(uniar, prompts)
    check_model(prompts, uniar)
    if not prompts.for_generation:
        raise UsageError("this batch holds its answers: give batch.prompts()")
    sequences = _sequences_of(prompts, max_new_tokens)
    image_start = uniar.config.vision_start_token_id
    model_ends = text_options.pop("eos_token_id", uniar.generation_config.eos_token_id)
    end_ids = _as_list(model_ends) + _as_list(tokenizer.eos_token_id)

    with uniar_from_codes(uniar):
        while active := [sequence for sequence in sequences if sequence.tokens_left > 0]:
            writing = [sequence for sequence in active if sequence.ids[-1] != image_start]
            if writing:
                _generate_text(uniar, writing, end_ids, text_options)
                continue
            by_size: dict[GridSize, list[_Sequence]] = defaultdict(list)
            for sequence in active:
                announcement = tokenizer.decode(sequence.last_text[:-1])
                size = _announced_size(announcement, scaffold) or grid
                # The token that closes the image needs room too.
                if size[0] * size[1] < sequence.tokens_left:
                    by_size[size].append(sequence)
                else:
                    sequence.ended = True
            for size, drawing in by_size.items():
                _generate_images(uniar, drawing, size, image_temperature)
    return [
        UniARReply(sequence.ids[len(prompt) :], sequence.images[len(prompt.images) :])
        for sequence, prompt in zip(sequences, prompts.samples, strict=True)
    ]


def _as_list(token_ids: int | list[int] | None) -> list[int]:
    return [token_ids] if isinstance(token_ids, int) else list(token_ids or ())


def _sequences_of(prompts: Batch, max_new_tokens: int) -> list[_Sequence]:
    sequences = []
    bits = prompts.visual_codes.long()
    placed = zip(prompts.samples, prompts.places, prompts.visual_code_spans, strict=True)
    for sample, (row, column), span in placed:
        flat_images = bits[span.start : span.end].split([i.positions for i in sample.images])
        images = [
            flat.unflatten(0, (image.grid.rows, image.grid.cols))
            for flat, image in zip(flat_images, sample.images, strict=True)
        ]
        positions = prompts.position_ids[:, row, column:]
        max_length = len(sample) + max_new_tokens
        sequences.append(_Sequence(sample.input_ids.tolist(), images, positions, max_length))
    return sequences


def _generate_text(
    uniar: Any, sequences: list[_Sequence], end_ids: list[int], options: dict[str, Any]
) -> None:
    """Add text to each sequence, until it ends or opens an image."""
    config = uniar.config
    inputs = _padded_inputs(uniar, sequences)
    stop_ids = [*end_ids, config.vision_start_token_id]
    # A placeholder that no image stands behind would be refused in the next round.
    placeholders = [config.image_token_id, config.video_token_id]
    options = {
        "pad_token_id": stop_ids[0],
        **options,
        "suppress_tokens": [*placeholders, *options.get("suppress_tokens", ())],
        "num_return_sequences": 1,
        "return_dict_in_generate": False,
    }
    output = uniar.generate(
        input_ids=inputs.ids,
        attention_mask=inputs.mask,
        pixel_values=inputs.bits,
        image_grid_thw=inputs.grids,
        max_new_tokens=max(sequence.tokens_left for sequence in sequences),
        eos_token_id=stop_ids,
        **options,
    )
    generated = output[:, inputs.ids.shape[1] :].tolist()
    for sequence, new_ids in zip(sequences, generated, strict=True):
        stops = (count for count, token in enumerate(new_ids, 1) if token in stop_ids)
        length = min(next(stops, len(new_ids)), sequence.tokens_left)
        sequence.last_text = new_ids[:length]
        sequence.extend(sequence.last_text)
        sequence.ended = sequence.ids[-1] != config.vision_start_token_id


def _generate_images(
    uniar: Any, sequences: list[_Sequence], size: GridSize, temperature: float
) -> None:
    """Add an image of that size to each sequence, and close it."""
    prefix = _padded_inputs(uniar, sequences)
    rows, columns = size
    offsets = torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns)).T
    for sequence in sequences:
        sequence.extend([uniar.config.image_token_id] * (rows * columns), offsets)
    # `[3, sequences, tokens]`
    positions = _pad_left([sequence.positions.T for sequence in sequences]).permute(2, 0, 1)
    images = uniar.generate_visual(
        prefix_input_ids=prefix.ids,
        attention_mask=prefix.mask,
        pos_ids_image=positions[..., prefix.ids.shape[1] :],
        pos_ids_all=positions,
        image_token_num=rows * columns,
        temperature=temperature,
        pixel_values=prefix.bits,
        input_image_grid_thw=prefix.grids,
        return_raw_codes=True,
    )
    for sequence, image in zip(sequences, images, strict=True):
        sequence.images.append(image.unflatten(0, size))
        sequence.extend([uniar.config.vision_end_token_id])


def _padded_inputs(uniar: Any, sequences: list[_Sequence]) -> _PaddedInputs:
    device = sequences[0].positions.device
    unpadded = [torch.tensor(sequence.ids, device=device) for sequence in sequences]
    ids = _pad_left(unpadded)
    mask = _pad_left([torch.ones_like(tensor) for tensor in unpadded])
    images = [image for sequence in sequences for image in sequence.images]
    if not images:
        return _PaddedInputs(ids, mask, None, None)
    merge = uniar.config.vision_config.spatial_merge_size
    bits = torch.cat([image.flatten(0, 1) for image in images])
    grids = [(1, image.shape[0] * merge, image.shape[1] * merge) for image in images]
    return _PaddedInputs(ids, mask, bits, ids.new_tensor(grids))


def _pad_left(tensors: list[Tensor]) -> Tensor:
    return pad_sequence(tensors, batch_first=True, padding_side="left")


def _announced_size(text: str, scaffold: str) -> GridSize | None:
    """The rows and columns in the scaffold that ends `text`, if one does."""
    pattern = re.escape(scaffold)
    for name in ("rows", "cols"):
        pattern = pattern.replace(re.escape(f"{{{name}}}"), rf"(?P<{name}>[1-9]\d{{0,5}})", 1)
    match = re.search(pattern + r"\Z", text)
    if match is None or len(match.groups()) != 2:
        return None
    return int(match["rows"]), int(match["cols"])
