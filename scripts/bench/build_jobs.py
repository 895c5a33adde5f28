"""What the jobs of `bench_build.py` share: rounds, the table's lines, and made-up rows.

A job is a function from a `Trial` to `Line`s. It tells of its progress on stderr.
"""

import io
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Python's own manual is English that every machine has.
SENTENCES = re.findall(r"[A-Z][^.]{20,200}\.", " ".join(" ".join(topics.values()).split()))
WORDS = sorted({word for sentence in SENTENCES for word in re.findall(r"[a-z]{2,6}\b", sentence)})
# Real text never runs out of new words, and a tokenizer is faster on those that it has seen.
NEW_WORDS = 0.05


@dataclass
class Trial:
    """How to run one job. `folder` is empty, and is removed afterwards."""

    folder: Path
    scale: float
    most_rounds: int
    deadline: float
    photos: Path | None

    def scaled(self, count):
        return max(1, round(count * self.scale))

    def rounds(self):
        """Counts the rounds. After the first, none starts that would end after the deadline."""
        for number in range(self.most_rounds):
            started = time.monotonic()
            yield number
            if 2 * time.monotonic() - started > self.deadline:
                return


def tell(text):
    print(text, file=sys.stderr, flush=True)


def prose(rng, characters):
    text = rng.choice(SENTENCES)
    while len(text) < characters - 50:
        text += " " + rng.choice(SENTENCES)
    return " ".join(
        rng.choice(WORDS) + rng.choice(WORDS) if rng.random() < NEW_WORDS else word
        for word in text.split()
    )


def exchanges(rng, count):
    roles = [("user", 150), ("assistant", 450)] * count
    return [{"role": r, "content": prose(rng, size * rng.uniform(0.3, 1.7))} for r, size in roles]


def text_chats(rng, count):
    return [{"messages": exchanges(rng, rng.randint(1, 3))} for _ in range(count)]


def text_model():
    """Its folder, so that no contender asks the Hub."""
    names = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
    (folder,) = {Path(hf_hub_download(TEXT_MODEL, name)).parent for name in names}
    return folder


def drawn_picture(rng, size):
    """With detail at every scale, so that it compresses and decodes about as a photograph does."""
    total = np.zeros((size[1], size[0], 3), np.float32)
    for side in (4, 16, 64, 256):
        layer = Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8))
        total += (np.asarray(layer.resize(size), np.float32) - 127.5) / side**0.5
    return Image.fromarray((total * 1.5 + 127.5).clip(0, 255).astype(np.uint8))


def file_bytes(picture, form="JPEG"):
    file = io.BytesIO()
    picture.save(file, form, quality=90)
    return file.getvalue()


def distinct(file, number):
    """An image's cell. Bytes after the file's end change its hash, and not its picture."""
    return {"bytes": file + number.to_bytes(8, "big"), "path": None}
