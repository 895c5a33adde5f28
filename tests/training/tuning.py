"""Fine-tuning tiny models through the three trainers, in this process or on two ranks.

The references use no batch: they run each sequence alone, and follow the losses' definitions.
"""

import json

import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from tokenizers import Tokenizer
from torch.nn.functional import logsigmoid

from tests.adapters.models import llama, qwen3_vl
from tests.making import build
from tests.templates.chats import assistant, user
from tests.training.harness import start_ranks, text_mean_loss, token_losses, training_arguments
from wds_load import Dataset, Loader
from wds_load.errors import UsageError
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
    backend = Tokenizer.from_str(Dataset(source).catalog.vocabulary.definition)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")


def other_model(new_model):
    """A reference model that differs from the policy, or every first loss would be log 2."""
    model = new_model()
    model.lm_head.weight.data *= 0.9
    return model


def arguments(config, out, **changes):
    chosen = {"learning_rate": RATE, "num_train_epochs": EPOCHS, "logging_steps": 1}
    return training_arguments(config, out, **chosen | changes)


def trainer_for(kind, source, out, loader=None, model=None, new_model=llama, **changes):
    make, config = KINDS[kind]
    return make(
        model or new_model(),
        args=arguments(config, out, **changes),
        train_dataset=Loader(source, **SETTINGS) if loader is None else loader,
        eval_dataset=Loader(source, token_budget=400, tail="repeat", shuffle=False),
        processing_class=tokenizer_of(source),
        **({"ref_model": other_model(new_model)} if kind == "dpo" else {}),
    )


def log_probability(model, sample):
    return -token_losses(model, sample).sum()


def margins(model, samples, new_model=llama):
    frozen = other_model(new_model).requires_grad_(False)
    gains = [
        [log_probability(model, side) - log_probability(frozen, side) for side in (s, s.rejected)]
        for s in samples
    ]
    return torch.stack([BETA * (chosen - rejected) for chosen, rejected in gains])


def mean_loss(model, samples, new_model=llama):
    if samples[0].rejected is None:
        return text_mean_loss(model, samples)
    return -logsigmoid(margins(model, samples, new_model)).mean()


def outcome(trainer, resume=None):
    trainer.train(resume and str(resume))
    log = [entry for entry in trainer.state.log_history if "loss" in entry]
    # Older versions of TRL log their metrics, and do not return them.
    evaluated = trainer.evaluate() | trainer.state.log_history[-1]
    return trainer.model.state_dict(), log, evaluated


def run_all(folder, chats, pairs, image_chats, image_pairs):
    """On each of two ranks: every trainer, unbroken, resumed, and with images in some rows."""
    start_ranks()
    results = {}
    for kind in KINDS:
        source = pairs if kind == "dpo" else chats
        out = folder / kind
        results[kind] = outcome(trainer_for(kind, source, out, save_strategy="steps", save_steps=1))
        dist.barrier()
        results[kind, "resumed"] = outcome(trainer_for(kind, source, out), out / "checkpoint-1")
        source = image_pairs if kind == "dpo" else image_chats
        results[kind, "images"] = outcome(trainer_for(kind, source, out, new_model=qwen3_vl))
    results["tensor parallel"] = train_tensor_parallel(folder, chats)
    return results


def train_tensor_parallel(folder, chats):
    """The log of two processes that Trainer takes for the shards of one model.

    Accelerate shards no model on a CPU, so each has a whole copy that only says it is a shard.
    """

    def trainer_of_shard(loader):
        trainer = trainer_for("default", chats, folder, loader)
        trainer.model._tp_size = 2
        return trainer

    with pytest.raises(UsageError, match="rank=0 and world_size=1"):
        trainer_of_shard(Loader(chats, **SETTINGS)).train()
    trainer = trainer_of_shard(Loader(chats, **SETTINGS, rank=0, world_size=1))
    trainer.train()
    return trainer.state.log_history
