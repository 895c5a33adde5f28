"""The main job: real image chats, built for a pretrained model, uploaded and streamed into it."""

import json
import re
import sys

import pytest
import torch
from PIL import Image

from scripts import finetune_vlm
from tests.making import build
from wds_build.upload.cli import main as upload
from wds_load import Loader
from wds_load.adapters import transformers_inputs

pytestmark = pytest.mark.slow

# Each file, and the folder at which its paths start.
FILES = {
    "photos": ("llamafactory/data/mllm_demo.json", "llamafactory/data"),
    "charts": ("qwen_vl_finetune/demo/single_images.json", "qwen_vl_finetune"),
}
ROLES = {"human": "user", "gpt": "assistant"}


def as_messages(row, root):
    """A row as the processor's documentation would have it written."""
    files, messages = iter(row.get("images") or [row["image"]]), []
    for said in row.get("messages") or row["conversations"]:
        content = [
            {"type": "image", "image": Image.open(root / next(files)).convert("RGB")}
            if piece == "<image>"
            else {"type": "text", "text": piece}
            for piece in re.split("(<image>)", said.get("content") or said["value"])
            if piece
        ]
        messages.append({"role": said.get("role") or ROLES[said["from"]], "content": content})
    return messages


def own_inputs(processor, messages):
    """With labels from the end of each `Assistant:` through its end token."""
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = dict(processor.apply_chat_template(messages, **options))
    ids, encode = inputs["input_ids"][0].tolist(), processor.tokenizer.encode
    opening, (end,) = encode("\nAssistant:"), encode("<end_of_utterance>")
    labels = torch.full_like(inputs["input_ids"], -100)
    for start in range(len(ids)):
        if ids[start - len(opening) : start] == opening:
            own = slice(start, ids.index(end, start) + 1)
            labels[0, own] = inputs["input_ids"][0, own]
    return inputs | {"labels": labels}


def test_smolvlm_trains_from_s3_on_what_its_processor_gives(
    shared, smolvlm, s3, tmp_path, monkeypatch, capsys
):
    import transformers
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor, chat, wanted = AutoProcessor.from_pretrained(smolvlm), shared / "data" / "chat", {}
    # Beside torchvision, transformers 5 would resample with that.
    if on_pillow := getattr(transformers, "Idefics3ImageProcessorPil", None):
        processor.image_processor = on_pillow.from_pretrained(smolvlm)
    for name, (file, root) in FILES.items():
        out = build(chat / file, tmp_path / name, "--media-root", chat / root, model=smolvlm)
        assert upload([str(out), f"{s3}/{name}"]) == 0
        rows = json.loads((chat / file).read_text())
        batches = list(Loader(f"{s3}/{name}", batch_size=1))
        assert len(batches) == len(rows)
        for batch in batches:
            row, ours = rows[batch.samples[0].source["row"]], transformers_inputs(batch)
            theirs = wanted[batch.sample_ids[0]] = own_inputs(
                processor, as_messages(row, chat / root)
            )
            assert (theirs["labels"] >= 0).any()
            for key in ("input_ids", "labels", "pixel_values"):
                torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=1e-6)
    assert "the processor's ids for 2 images" in capsys.readouterr().out

    steps = []
    for last in (1, 2):
        flags = "--model", smolvlm, "--out", str(tmp_path / "run"), "--steps", str(last)
        monkeypatch.setattr(sys, "argv", ["finetune_vlm", f"{s3}/charts", *flags])
        assert finetune_vlm.main() == 0
        steps += re.findall(r"step (\d+): loss (\S+) on (\w+)", capsys.readouterr().out)
    order = [batch.sample_ids[0] for batch in Loader(f"{s3}/charts", batch_size=1)]
    assert [(step, name) for step, _, name in steps] == [("1", order[0]), ("2", order[1])]
    model = AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    with torch.no_grad():
        assert float(steps[0][1]) == pytest.approx(model(**wanted[order[0]]).loss.item(), abs=1e-5)
