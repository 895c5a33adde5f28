"""Replies of text and images from UniAR's own two generators, for prompts with codes alone."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from wds_load.adapters.uniar_model import check_codes, find_uniar, uniar_from_codes
from wds_load.batch.batch import Batch
from wds_load.errors import UsageError
from wds_load.layout.settings import LayoutSettings

Size = tuple[int, int]


@dataclass(frozen=True)
class UniARReply:
    """What follows one prompt."""

    #: As a sample has them: with its end token, and a placeholder for each position of an image.
    input_ids: list[int]
    #: int64 `[rows, cols, 4, 4, 64]` each: the bits of the images that it drew.
    images: list[Tensor]


@dataclass
class _Row:
    """A prompt and its reply so far. `images` are given and drawn ones alike."""

    ids: list[int]
    images: list[Tensor]
    #: `[3, tokens]`, on the model's device.
    positions: Tensor
    limit: int
    ended: bool = False
    #: The text that was written last, in which an image is announced.
    said: list[int] = field(default_factory=list)

    @property
    def room(self) -> int:
        return 0 if self.ended else self.limit - len(self.ids)

    def extend(self, ids: list[int], offsets: Tensor | None = None) -> None:
        offsets = torch.arange(len(ids)).expand(3, -1) if offsets is None else offsets
        added = offsets.to(self.positions.device) + self.positions.max() + 1
        self.ids, self.positions = self.ids + ids, torch.cat([self.positions, added], 1)


def uniar_generate(
    model: nn.Module,
    prompts: Batch,
    tokenizer: Any,
    *,
    max_new_tokens: int = 4096,
    image_temperature: float = 1.0,
    scaffold: str = LayoutSettings.scaffold,
    grid: Size = (30, 30),
    **text_options: Any,
) -> list[UniARReply]:
    """Continue `batch.prompts()`, drawing an image wherever the model opens one.

    An image has the size that the model announces in `scaffold`, or else `grid`. Its positions
    count towards `max_new_tokens`, and one that does not fit ends the reply. `text_options` go to
    the model's `generate`.
    """
    uniar = find_uniar(model)
    check_codes(uniar, prompts)
    if not prompts.for_generation:
        raise UsageError("this batch holds its answers: give batch.prompts()")
    rows, opening = _rows_of(prompts, max_new_tokens), uniar.config.vision_start_token_id
    stops = text_options.pop("eos_token_id", uniar.generation_config.eos_token_id)
    stops = [*([stops] if isinstance(stops, int) else stops or []), tokenizer.eos_token_id]
    with uniar_from_codes(uniar):
        while active := [row for row in rows if row.room > 0]:
            if writing := [row for row in active if row.ids[-1] != opening]:
                _write(uniar, writing, [i for i in stops if i is not None], text_options)
                continue
            by_size: dict[Size, list[_Row]] = {}
            for row in active:
                size = _announced(tokenizer.decode(row.said[:-1]), scaffold) or grid
                row.ended = size[0] * size[1] >= row.room
                if not row.ended:
                    by_size.setdefault(size, []).append(row)
            for size, drawing in by_size.items():
                _draw(uniar, drawing, size, image_temperature)
    return [
        UniARReply(row.ids[len(sample) :], row.images[len(sample.images) :])
        for row, sample in zip(rows, prompts.samples, strict=True)
    ]


def _rows_of(prompts: Batch, room: int) -> list[_Row]:
    rows, bits = [], prompts.visual_codes.long()
    placed = zip(prompts.samples, prompts.places, prompts.visual_code_spans, strict=True)
    for sample, (row, column), span in placed:
        own = bits[span.start : span.end].split([image.positions for image in sample.images])
        grids = (image.grid for image in sample.images)
        images = [b.unflatten(0, (g.rows, g.cols)) for b, g in zip(own, grids, strict=True)]
        positions = prompts.position_ids[:, row, column:]
        rows.append(_Row(sample.input_ids.tolist(), images, positions, len(sample) + room))
    return rows


def _write(uniar: Any, rows: list[_Row], stops: list[int], options: dict[str, Any]) -> None:
    """Add text to each row, until it ends or opens an image."""
    config, (ids, mask, bits, grids) = uniar.config, _padded(uniar, rows)
    # A placeholder that no image stands behind would be refused in the next round.
    banned = [config.image_token_id, config.video_token_id, *options.get("suppress_tokens", ())]
    ends = [*stops, config.vision_start_token_id]
    fixed = {"suppress_tokens": banned, "num_return_sequences": 1, "return_dict_in_generate": False}
    output = uniar.generate(
        input_ids=ids,
        attention_mask=mask,
        pixel_values=bits,
        image_grid_thw=grids,
        max_new_tokens=max(row.room for row in rows),
        eos_token_id=ends,
        **{"pad_token_id": ends[0]} | options | fixed,
    )
    for row, new in zip(rows, output[:, ids.shape[1] :].tolist(), strict=True):
        length = next((n for n, token in enumerate(new, 1) if token in ends), len(new))
        row.said = new[: min(length, row.room)]
        row.extend(row.said)
        row.ended = row.ids[-1] != config.vision_start_token_id


def _draw(uniar: Any, rows: list[_Row], size: Size, temperature: float) -> None:
    """Add an image of that size to each row, and close it."""
    config, (ids, mask, bits, grids) = uniar.config, _padded(uniar, rows)
    offsets = torch.cartesian_prod(*map(torch.arange, (1, *size))).T
    for row in rows:
        row.extend([config.image_token_id] * offsets.shape[1], offsets)
    positions = _left_padded([row.positions.T for row in rows]).permute(2, 0, 1)
    drawn = uniar.generate_visual(
        prefix_input_ids=ids,
        attention_mask=mask,
        pos_ids_image=positions[..., ids.shape[1] :],
        pos_ids_all=positions,
        image_token_num=offsets.shape[1],
        temperature=temperature,
        pixel_values=bits,
        input_image_grid_thw=grids,
        return_raw_codes=True,
    )
    for row, image in zip(rows, drawn, strict=True):
        row.images.append(image.unflatten(0, size))
        row.extend([config.vision_end_token_id])


def _padded(uniar: Any, rows: list[_Row]) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Ids and their mask, and the bits and grids of any images."""
    device, merge = rows[0].positions.device, uniar.config.vision_config.spatial_merge_size
    each = [torch.tensor(row.ids, device=device) for row in rows]
    ids, mask = _left_padded(each), _left_padded([torch.ones_like(own) for own in each])
    if not (images := [image for row in rows for image in row.images]):
        return ids, mask, None, None
    grids = ids.new_tensor([(1, i.shape[0] * merge, i.shape[1] * merge) for i in images])
    return ids, mask, torch.cat([image.flatten(0, 1) for image in images]), grids


def _left_padded(tensors: list[Tensor]) -> Tensor:
    return pad_sequence(tensors, batch_first=True, padding_side="left")


def _announced(text: str, scaffold: str) -> Size | None:
    """The rows and columns in the scaffold that ends a text."""
    pattern = re.escape(scaffold)
    for name in ("rows", "cols"):
        pattern = pattern.replace(re.escape(f"{{{name}}}"), rf"(?P<{name}>[1-9]\d{{0,5}})", 1)
    found = re.search(pattern + r"\Z", text)
    return (int(found["rows"]), int(found["cols"])) if found and len(found.groups()) == 2 else None
