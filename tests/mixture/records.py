"""Small builds of each record kind, and examples written out as text."""

import json
import re
from itertools import groupby, islice

from tests.making import build, picture
from wds_load import Mixture

PAD = "<|image_pad|>"
VIDEOS = ["1.mp4", "2.avi", "3.mp4", "4.mp4"]


def build_rows(folder, rows, *flags, model="builtin", **splits):
    """Through `wds-build`, from JSONL. A `(width, height)` in a row becomes a picture's file."""
    source, made = folder / "rows", set()
    source.mkdir(parents=True)

    def cell(value):
        if isinstance(value, tuple):
            name = "x".join(map(str, value)) + ".png"
            if name not in made:
                made.add(name)
                (source / name).write_bytes(picture(*value[:2], seed=sum(value)))
            return name
        return [cell(inner) for inner in value] if isinstance(value, list) else value

    for split, some in {"train": rows, **splits}.items():
        lines = [json.dumps({name: cell(value) for name, value in row.items()}) for row in some]
        (source / f"{split}.jsonl").write_text("\n".join(lines))
    return build(source, folder / "dataset", *flags, model=model)


def build_real_videos(folder, shared):
    rows = [{"video": name, "caption": f"Clip {name}"} for name in VIDEOS]
    media = shared / "data/chat/llamafactory/data/mllm_demo_data"
    return build_rows(folder, rows, "--media-root", media, "--frames", 4, "--max-long-edge", 128)


def take(mixture, count):
    return list(islice(mixture, count))


def make_ranks(sources, weights, world_size, state=None, reweight=False, **options):
    """Every rank's mixture, after that state has been through JSON."""
    made = [
        Mixture(sources, weights, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    for mixture in made if state else ():
        mixture.load_state_dict(json.loads(json.dumps(state)), reweight=reweight)
    return made


def updates(ranks, count):
    """The batches of all ranks in each of the next updates."""
    each = ranks[0].accumulate
    runs = [take(rank, count * each) for rank in ranks]
    # An iterator that is dropped after its first batch moves nothing.
    for rank, run in zip(ranks, runs, strict=True):
        if len(run) == 1:
            rank.load_state_dict(rank.state_dict(after=run[0]))
    steps = list(zip(*runs, strict=True))
    return [[b for step in steps[n : n + each] for b in step] for n in range(0, len(steps), each)]


def ids_of(batches, key=None):
    return [i for b in batches if not b.repeated and key in (None, b.key) for i in b.sample_ids]


def examples(dataset, view, count=1, **options):
    """The samples of that view's first batches."""
    options = {"batch_size": 1, "caption_dropout": 0} | options
    mixture = Mixture({"d": dataset}, {f"d/{view}": 1}, **options)
    return [sample for batch in take(mixture, count) for sample in batch.samples]


def written(sample, end="<|endoftext|>"):
    """A built-in sample as text: `[...]` has loss, `(n)` is a given payload, `{n}` a generated."""
    names = [end, "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", PAD]
    names += ["<think>", "</think>"]
    marks = zip(sample.input_ids, sample.labels, sample.generated_sequence_mask, strict=True)
    text = ""
    for (loss, generated), run in groupby(marks, lambda mark: (mark[1] != -100, mark[2])):
        data = b"".join(bytes([i]) if i < 256 else names[i - 256].encode() for i, _, _ in run)
        shape = "{{{}}}" if generated else "({})"
        piece = re.sub(
            f"({re.escape(PAD)})+",
            lambda found, shape=shape: shape.format(len(found[0]) // len(PAD)),
            data.decode(),
        )
        text += f"[{piece}]" if loss else piece
    return text


def content(batch):
    """All that a trainer gets from a batch, in a form that compares."""
    tensors = (batch.input_ids, batch.labels, batch.token_mask, batch.visual_codes_packed)
    where = (batch.key, batch.step, batch.micro_step, batch.epoch, batch.sample_ids)
    return (*where, *((tuple(t.shape), t.numpy().tobytes()) for t in tensors))
