"""Fine-tuning a tiny Llama through the three trainers, here or, under torchrun, on two ranks.

The references use no batch: they run each sequence alone, and follow the losses' definitions.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
import trl
from torch.nn.functional import cross_entropy, logsigmoid

from tests.adapters.models import llama
from tests.making import build
from tests.templates.chats import assistant, user
from wds_load import Dataset, Loader
from wds_load.frameworks.trainer import Trainer
from wds_load.frameworks.trl import DPOTrainer, SFTTrainer

RATE, BETA, EPOCHS = 0.05, 0.1, 2
# Batches of unequal sizes, and repeats in the last update.
SETTINGS = {"token_budget": 280, "tail": "repeat", "accumulate": 2}
KINDS = {
    "default": (Trainer, transformers.TrainingArguments),
    "sft": (SFTTrainer, trl.SFTConfig),
    "dpo": (DPOTrainer, trl.DPOConfig),
}


def row(number, kind):
    prompt, good = [user(f"Count to {number}.")], [assistant("one " * (1 + number * 7 % 20))]
    if kind == "dpo":
        return {"prompt": prompt, "chosen": good, "rejected": [assistant("No" + "!" * number)]}
    return {"prompt": prompt, "completion": good}


def built(folder, rows, *flags, model="builtin"):
    folder.mkdir(exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return build(folder / "rows.jsonl", folder / "out", *flags, model=model)


def tokenizer_of(source):
    from tokenizers import Tokenizer

    backend = Tokenizer.from_str(Dataset(source).catalog.vocabulary.definition)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")


def other_model():
    """A reference model that differs from the policy, or every first loss would be log 2."""
    model = llama()
    model.lm_head.weight.data *= 0.9
    return model


def arguments(config, out, **changes):
    plain = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, "bf16": False}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "save_strategy": "no"}
    chosen = {"num_train_epochs": EPOCHS, "gradient_accumulation_steps": 2, "logging_steps": 1}
    return config(str(out), **{"learning_rate": RATE} | plain | quiet | chosen | changes)


def trainer_for(kind, source, out, loader=None, model=None, **changes):
    make, config = KINDS[kind]
    return make(
        model or llama(),
        args=arguments(config, out, **changes),
        train_dataset=Loader(source, **SETTINGS) if loader is None else loader,
        eval_dataset=Loader(source, token_budget=400, tail="repeat", shuffle=False),
        processing_class=tokenizer_of(source),
        **({"ref_model": other_model()} if kind == "dpo" else {}),
    )


def log_probability(model, sample):
    ids, labels = torch.tensor(sample.input_ids), torch.tensor(sample.labels)
    return -cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="sum")


def margins(model, samples):
    frozen = other_model().requires_grad_(False)
    gains = [
        [log_probability(model, side) - log_probability(frozen, side) for side in (s, s.rejected)]
        for s in samples
    ]
    return torch.stack([BETA * (chosen - rejected) for chosen, rejected in gains])


def mean_loss(model, samples):
    if samples[0].rejected is not None:
        return -logsigmoid(margins(model, samples)).mean()
    targets = sum(int((sample.labels[1:] != -100).sum()) for sample in samples)
    return -sum(log_probability(model, sample) for sample in samples) / targets


def updates_of(loaders):
    """The samples of each update over all those ranks, without the repeats."""
    for _ in range(EPOCHS):
        runs = [list(loader) for loader in loaders]
        for step in range(0, len(runs[0]), 2):
            batches = [b for run in runs for b in run[step : step + 2] if not b.repeated]
            yield [sample for batch in batches for sample in batch.samples]


def reference(updates):
    """The model after those updates, and the loss of each."""
    model, losses = llama(), []
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for samples in updates:
        loss = mean_loss(model, samples)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


def outcome(trainer, resume=None):
    trainer.train(resume and str(resume))
    log = [entry for entry in trainer.state.log_history if "loss" in entry]
    # Older versions of TRL log their metrics, and do not return them.
    evaluated = trainer.evaluate() | trainer.state.log_history[-1]
    return trainer.model.state_dict(), log, evaluated


def main(chats, pairs, folder):
    dist.init_process_group("gloo")
    results = {}
    for kind in KINDS:
        source, out = pairs if kind == "dpo" else chats, folder / kind
        results[kind] = outcome(trainer_for(kind, source, out, save_strategy="steps", save_steps=1))
        dist.barrier()
        results[kind, "resumed"] = outcome(trainer_for(kind, source, out), out / "checkpoint-1")
    torch.save(results, folder / f"rank-{dist.get_rank()}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
