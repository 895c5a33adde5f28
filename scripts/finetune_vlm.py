#!/usr/bin/env python3
"""Fine-tune a pretrained vision-language model from shards, and ask it through its own processor.

Running the command again resumes from OUT with the next batch. The vision tower stays frozen.
"""

import argparse
import functools
import hashlib
import sys
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from wds_load import Loader
from wds_load.adapters import transformers_inputs
from wds_load.terminal import positive, run_command

SAVE_EVERY = 50


def train(model: Any, flags: argparse.Namespace) -> None:
    loader = Loader(flags.datasets, batch_size=flags.batch_size, seed=flags.seed)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), flags.learning_rate)
    file = Path(flags.out, "checkpoint.pt")
    step = 0
    if file.exists():
        saved = torch.load(file, map_location="cpu")
        model.load_state_dict(saved["weights"], strict=False)
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        step = saved["step"]
        print(f"resuming after step {step}")

    model.train()
    while step < flags.steps:
        for batch in loader:  # the rest of an epoch
            loss = model(**transformers_inputs(batch.to(model.device), model=model)).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            mean = loss.item() / batch.loss_scale  # on several ranks, add up each one's
            print(f"step {step}: loss {mean:.6f} on {' '.join(batch.sample_ids)}", flush=True)
            if step % SAVE_EVERY == 0 or step == flags.steps:
                states = {"optimizer": optimizer.state_dict(), "loader": loader.state_dict()}
                file.parent.mkdir(parents=True, exist_ok=True)
                torch.save({"weights": trained, "step": step, **states}, file.with_suffix(".new"))
                file.with_suffix(".new").replace(file)
            if step == flags.steps:
                break


def ask(model: Any, name: str, image: str, question: str) -> str:
    """With nothing of this project's, as the model will be served."""
    processor = AutoProcessor.from_pretrained(name)
    picture = {"type": "image", "image": Image.open(image).convert("RGB")}
    messages = [{"role": "user", "content": [picture, {"type": "text", "text": question}]}]
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    output = model.eval().generate(**inputs, max_new_tokens=32, do_sample=False)
    return str(
        processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    )


def freeze(tower: torch.nn.Module, remember: bool) -> None:
    """With `remember`, a batch's images pass through it once. On a CPU it is most of a step."""
    tower.requires_grad_(False)
    forward = tower.forward
    seen: dict[bytes, Any] = {}

    @functools.wraps(forward)
    def remembering(pixel_values: torch.Tensor, **more: Any) -> Any:
        key = hashlib.sha256(pixel_values.cpu().numpy().tobytes()).digest()
        if key not in seen:
            seen[key] = forward(pixel_values=pixel_values, **more)
        # The model writes into what the tower returns.
        return type(seen[key])(**seen[key])

    if remember:
        tower.forward = remembering  # type: ignore[method-assign]


def run(flags: argparse.Namespace) -> None:
    model = AutoModelForImageTextToText.from_pretrained(flags.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    towers = (part for name, part in model.model.named_children() if name.startswith("vis"))
    freeze(next(towers), flags.remember_images)
    train(model, flags)
    for image, question in flags.ask:
        print(f"{question} {ask(model, flags.model, image, question).strip()}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("datasets", nargs="+", metavar="DATASET", help="folders or URLs, built for --model")
    add("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="default %(default)s")
    add("--out", required=True, help="a folder for the checkpoint")
    add("--steps", type=int, default=100, help="in all, with those of earlier runs (default 100)")
    add("--batch-size", type=positive, default=1)
    add("--learning-rate", type=float, default=1e-4)
    add("--seed", type=int, default=0)
    add("--remember-images", action="store_true", help="for a few images that come many times")
    add("--ask", nargs=2, action="append", default=[], metavar=("IMAGE", "QUESTION"))
    flags = parser.parse_args()
    return run_command(parser.prog, lambda: run(flags))


if __name__ == "__main__":
    sys.exit(main())
