"""What pixels cost a training loop, here and through transformers' image processor.

    python scripts/bench_load.py pixels [--photos FOLDER] [--images 64] [--step 0.3]

It needs no network. Without --photos it makes JPEGs of a photograph's sizes and grain. With a GPU
it also runs the README's loop on a model of SmolVLM-256M's size, with random weights.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.utils._python_dispatch import TorchDispatchMode

from scripts.bench.measure import Line, print_table, ratios
from wds_build import build
from wds_load import Loader
from wds_load.adapters import transformers_inputs

BATCH = 4
# A loader learns from the first batch that pixels are wanted, and is ahead from the third.
WARM_UP = 2
ROUNDS = 3
SIZES = [(640, 427), (1024, 683), (800, 600), (1280, 960), (768, 1024)]
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
SMOLVLM = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}} | HALVES
QWEN3_VL = {"patch_size": 16, "min_pixels": 65536, "max_pixels": 16_777_216} | HALVES
TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>\n"
    "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


def made_photo(number):
    """Noise at every scale, weaker as it is finer, which compresses about as a photograph does."""
    rng = np.random.default_rng(number)
    size = SIZES[number % len(SIZES)]
    pixels = np.full((size[1], size[0], 3), 128.0)
    for side, strength in ((4, 0.6), (32, 0.3), (256, 0.2)):
        coarse = Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8))
        pixels += strength * (np.asarray(coarse.resize(size, Image.Resampling.BICUBIC)) - 128.0)
    pixels += rng.normal(0, 4, (size[1], size[0], 1))
    buffer = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def write_rows(folder, photos, count):
    """A chat for each of `count` files. Bytes after a JPEG's end make its copies differ."""
    with open(folder / "rows.jsonl", "w") as file:
        for number, data in enumerate(islice(cycle(photos), count)):
            (folder / f"{number}.jpg").write_bytes(data + str(number).encode())
            row = {"question": "What is this?", "answer": "A photograph of something. " * 4}
            print(json.dumps(row | {"image": f"{number}.jpg"}), file=file)
    return folder / "rows.jsonl"


def image_processor(name, settings, on_pillow):
    """transformers 5 marks the class on Pillow by a suffix, and 4 the one on torchvision."""
    suffixes = ("Pil", "") if on_pillow else ("Fast", "")
    if transformers.__version__ >= "5" and not on_pillow:
        suffixes = ("",)
    classes = (getattr(transformers, f"{name}ImageProcessor{end}", None) for end in suffixes)
    return next(filter(None, classes))(**settings)


def write_smolvlm(folder):
    """SmolVLM-256M's config and processor, with a tokenizer of bytes."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    labels = [f"<row_{row}_col_{col}>" for row in range(1, 7) for col in range(1, 7)]
    marks = ["<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>"]
    backend.add_special_tokens(["<pad>", "<image>", *marks, *labels])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<end_of_utterance>"
    )
    images = image_processor("Idefics3", SMOLVLM, on_pillow=True)
    processor = transformers.Idefics3Processor(
        images, tokenizer, image_seq_len=64, chat_template=TEMPLATE
    )
    processor.save_pretrained(folder)
    text = {"vocab_size": 49280, "hidden_size": 576, "intermediate_size": 1536}
    text |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    text |= {"max_position_embeddings": 8192, "eos_token_id": tokenizer.eos_token_id}
    tower = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
    tower |= {"num_attention_heads": 12, "image_size": 512, "patch_size": 16}
    transformers.Idefics3Config(
        text_config=text,
        vision_config=tower,
        scale_factor=4,
        image_token_id=backend.token_to_id("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    ).save_pretrained(folder)
    return folder


class BytesSent(TorchDispatchMode):
    """Counts the bytes of this thread's copies from the CPU to another device."""

    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.ops.aten._to_copy.default and args[0].is_cpu and not result.is_cpu:
            self.total += args[0].nbytes
        return result


def our_inputs(batch, device):
    return transformers_inputs(batch.to(device))


def their_inputs(processor):
    def inputs(batch, device):
        files = [io.BytesIO(sample.image_bytes[0]) for sample in batch.samples]
        made = processor(images=[[Image.open(file)] for file in files], return_tensors="pt")
        return {name: value.to(device) for name, value in made.items()}

    return inputs


def images_a_second(dataset, inputs, device):
    """For each core: by the CPU time of all threads, over an epoch, reading included."""
    inputs(next(iter(Loader(dataset, batch_size=BATCH))), device)
    loader = Loader(dataset, batch_size=BATCH)
    began = time.process_time()
    images = sum(len(batch) for batch in loader if inputs(batch, device))
    return images / (time.process_time() - began)


def wait_share(dataset, inputs, device, step):
    """The time from one step's end to the next one's inputs, as a share of a step that sleeps."""
    waits, ended = [], time.perf_counter()
    for batch in Loader(dataset, batch_size=BATCH):
        inputs(batch, device)
        waits.append(time.perf_counter() - ended)
        time.sleep(step)
        ended = time.perf_counter()
    return np.mean(waits[WARM_UP:]) / step


def bytes_an_image(dataset, inputs, device):
    batches = list(islice(Loader(dataset, batch_size=1, shuffle=False), len(SIZES)))
    with BytesSent() as sent:
        for batch in batches:
            inputs(batch, device)
    return sent.total / len(batches)


def levels_apart(dataset, processor, device):
    """The largest difference from the Pillow processor's pixels, in levels of 255."""
    largest = 0.0
    for batch in islice(Loader(dataset, batch_size=1, shuffle=False), len(SIZES)):
        ours = our_inputs(batch, device)["pixel_values"].cpu()
        theirs = their_inputs(processor)(batch, "cpu")["pixel_values"]
        largest = max(largest, (ours - theirs).abs().max().item() * 127.5)
    return largest


def compare(title, dataset, name, settings, step, target):
    has_gpu = torch.cuda.is_available()
    # With no GPU, the device's own work is left out on both sides.
    device = "cuda" if has_gpu else "meta"
    on_pillow = find_spec("torchvision") is None
    theirs = their_inputs(image_processor(name, settings, on_pillow))
    sides = our_inputs, theirs
    rounds = [[images_a_second(dataset, side, device) for side in sides] for _ in range(ROUNDS)]
    rates, waits, sent = np.median(rounds, 0), [], []
    for inputs in sides:
        waits.append(wait_share(dataset, inputs, device, step))
        sent.append(bytes_an_image(dataset, inputs, device) / 1e6)
    reference = image_processor(name, settings, on_pillow=True)
    levels = levels_apart(dataset, reference, "cuda" if has_gpu else "cpu")
    backend = "Pillow" if on_pillow else "torchvision"
    print(f"\n| {title} | Ours | The processor, on {backend} | Ratio |\n| --- | --- | --- | --- |")
    print(f"| Images a second a core | {rates[0]:.1f} | {rates[1]:.1f} | {np.divide(*rates):.1f} |")
    print(f"| The loop's wait, of a {step} s step | {waits[0]:.2%} | {waits[1]:.1%} | |")
    print(f"| MB sent for an image | {sent[0]:.1f} | {sent[1]:.1f} | 1/{sent[1] / sent[0]:.1f} |")
    print(f"| Most levels of 255 from Pillow's pixels | {levels:.0f} | | |", flush=True)
    figures = f"{rates[0]:.1f}/s", f"its processor on {backend}, {rates[1]:.1f}/s"
    results = ratios(*zip(*rounds, strict=True))
    return Line(f"Photographs to {title}'s inputs", results, *figures, at_least=target)


def readme_loop(dataset, checkpoint):
    """Print the share of time that the GPU spends between a step's end and the next forward."""
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    with torch.device("cuda"):
        model = transformers.AutoModelForImageTextToText.from_config(config).train()
    model.model.vision_model.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def now():
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def train(all_inputs):
        """The milliseconds of a step and of the gap before it, on the GPU's own clock."""
        begins, ends = [], []
        for inputs in all_inputs:
            begins.append(now())
            model(**inputs).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            ends.append(now())
        torch.cuda.synchronize()
        before = ends[WARM_UP - 1 : -1]
        gaps = [
            end.elapsed_time(begin) for end, begin in zip(before, begins[WARM_UP:], strict=True)
        ]
        return before[0].elapsed_time(ends[-1]) / len(gaps), np.mean(gaps)

    def from_a_loader():
        for batch in Loader(dataset, batch_size=BATCH, pack=True):
            yield transformers_inputs(batch.to("cuda"), model=model)

    ready = list(from_a_loader())
    train(ready[: WARM_UP + 1])
    alone, _ = train(ready)
    step, gap = train(from_a_loader())
    print(f"\nThe README's loop on {torch.cuda.get_device_name()}, {BATCH} photographs a step:")
    print(f"the GPU waits {gap / step:.2%} of the time ({gap:.1f} ms of {step:.0f}).")
    print(f"With all inputs already on the GPU, a step takes {alone:.0f} ms.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--photos", type=Path, help="a folder with JPEG files, at any depth")
    parser.add_argument("--images", type=int, default=64, help="how many chats to build")
    parser.add_argument("--step", type=float, default=0.3, help="the seconds of a sleeping step")
    parser.add_argument("--target", type=float, default=-np.inf, help="ours over theirs, at least")
    flags = parser.parse_args()
    if flags.images <= WARM_UP * BATCH:
        parser.error(f"--images must be over {WARM_UP * BATCH}")
    if flags.photos:
        files = [f for f in sorted(flags.photos.rglob("*")) if f.suffix in (".jpg", ".jpeg")]
        photos = [file.read_bytes() for file in files[: flags.images]]
    else:
        photos = [made_photo(number) for number in range(len(SIZES))]
    if not photos:
        parser.error(f"{flags.photos} has no JPEG file")
    # Idle threads of a team spin, which would count as the processor's CPU time.
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rows = write_rows(folder, photos, flags.images)
        checkpoint = write_smolvlm(folder / "checkpoint")
        with contextlib.redirect_stdout(io.StringIO()):
            build(rows, folder / "tiles", model=str(checkpoint))
            build(rows, folder / "patches", model="builtin", vision="pixels")
        lines = [
            compare("SmolVLM", folder / "tiles", "Idefics3", SMOLVLM, flags.step, flags.target),
            compare("Qwen3-VL", folder / "patches", "Qwen2VL", QWEN3_VL, flags.step, flags.target),
        ]
        if torch.cuda.is_available():
            readme_loop(folder / "tiles", checkpoint)
    return print_table(lines)
