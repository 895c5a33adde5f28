"""How such caches are built today: a row at a time in one process, and `torch.save` every 64."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from safetensors.torch import load_file
from tokenizers import Tokenizer

from tests.encoders.reference import ReferenceEncoder
from wds_load.format.manifest import Geometry
from wds_load.layout.images.grids import fit_grid

ROWS_A_FILE = 64


def sized(cell):
    picture = Image.open(io.BytesIO(cell["bytes"])).convert("RGB")
    size = fit_grid(*picture.size, 960, Geometry(min_pixels=65536)).size
    return np.asarray(picture.resize(size, Image.Resampling.BICUBIC))


def load_model(checkpoint, device, dtype):
    with torch.device(device):
        encoder = ReferenceEncoder(json.loads((checkpoint / "bsq_encoder/config.json").read_text()))
    weights = load_file(checkpoint / "bsq_encoder/model.safetensors")
    for part in (encoder.tower, encoder.levels):
        part.load_state_dict({name: weights[name] for name in part.state_dict()})
    encoder.to(device, getattr(torch, dtype))
    return encoder, Tokenizer.from_file(str(checkpoint / "tokenizer.json"))


def build_row_by_row(file, out, encoder, tokenizer):
    """Returns the number of rows. Its bits stay a byte each, as those caches store them."""
    Path(out).mkdir()
    held, count = [], 0
    for batch in pq.ParquetFile(file).iter_batches(16):
        for row in batch.to_pylist():
            codes = [encoder(sized(row[c])) for c in ("problem_image_0", "reasoning_image_0")]
            given, drawn = (
                f"<|vision_start|>{'<|image_pad|>' * len(bits)}<|vision_end|>" for bits in codes
            )
            text = (
                f"<|im_start|>user\n{row['question']}\n{given}<|im_end|>\n"
                f"<|im_start|>assistant\n<think>{row['resoning_thought_0']}</think>{drawn}"
                f"<think>{row['resoning_thought_1']}</think>{row['answer']}<|im_end|>"
            )
            ids = torch.tensor(tokenizer.encode(text).ids)
            held.append({"input_ids": ids, "codes": torch.cat(codes).cpu()})
            count += 1
            if len(held) == ROWS_A_FILE:
                torch.save(held, Path(out, f"{count}.pt"))
                held = []
    torch.save(held, Path(out, "last.pt"))
    return count
