"""`uniar_loss` and `information_gain` on two ranks, and in the precision of a framework."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.adapters.uniar_stand_in import uniar
from tests.batch.drafting import drafted, image, talk
from tests.synthetic import write_dataset
from tests.training.harness import on_two_ranks, start_ranks, training_arguments
from wds_load import Dataset, DatasetError, Loader, collate
from wds_load.adapters import information_gain, uniar_freeze_encoder, uniar_log_probs, uniar_loss
from wds_load.errors import UsageError
from wds_load.frameworks.trainer import Trainer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Five samples with from no event to two. On two ranks, one batch is a repeat."""
    replies = [["a", image(1, 1, 1), "b"], ["text alone"], [image(2, 1, 2)], ["c"], ["so", image()]]
    samples = drafted(*(talk([f"Why {n}?"], reply) for n, reply in enumerate(replies)))
    return write_dataset(tmp_path_factory.mktemp("uniar") / "data", samples)


def gain_of(model, batch):
    return information_gain(batch, batch.transitions, partial(uniar_log_probs, model)).gain


def train(model, batches):
    """Three updates, each of all those batches."""
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        for batch in batches:
            share = uniar_loss(model, batch) - 0.01 * gain_of(model, batch).sum()
            (share * batch.loss_scale).backward()
        optimizer.step()


def train_under_ddp_and_fsdp(folder, dataset):
    start_ranks()
    batches = list(Loader(dataset, batch_size=1, accumulate=3))
    with pytest.raises(UsageError, match="uniar_freeze_encoder"):
        uniar_loss(DistributedDataParallel(uniar()), batches[0])
    # A bare model involves no other rank, so this must make no collective call.
    if dist.get_rank() == 0:
        gain_of(uniar(), batches[0])

    replicated = uniar()
    uniar_freeze_encoder(replicated)
    train(DistributedDataParallel(replicated), batches)

    sharded = uniar()
    uniar_freeze_encoder(sharded)
    layers = [*sharded.model.language_model.layers, *sharded.visual_decoder]
    for module in [*layers, sharded.model.visual, sharded]:
        fully_shard(module)
    train(sharded, batches)
    return {
        "events": [sum(map(len, batch.transitions)) for batch in batches],
        "ddp": list(replicated.parameters()),
        "fsdp": [parameter.full_tensor() for parameter in sharded.parameters()],
    }


def test_two_ranks_with_unequal_events_end_with_the_weights_of_one_large_batch(dataset, tmp_path):
    results = on_two_ranks(train_under_ddp_and_fsdp, tmp_path, dataset)
    assert results[0]["events"] != results[1]["events"]
    model = uniar()
    train(model, [collate(Dataset(dataset))])
    assert (model.lm_head.weight - uniar().lm_head.weight).abs().max() > 0.005
    for result in results:
        for kind in ("ddp", "fsdp"):
            torch.testing.assert_close(result[kind], [*model.parameters()], rtol=0, atol=1e-4)


def watched_uniar():
    """The model, and the set of the dtypes in which its two heads have computed."""
    model = uniar()
    dtypes = set()
    for head in (model.lm_head, model.output_layer_vistok):
        head.register_forward_hook(lambda _, inputs, output: dtypes.add(output.dtype))
    return model, dtypes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_trainer_computes_in_the_precision_that_was_asked_for(dataset, tmp_path, dtype):
    model, dtypes = watched_uniar()
    options = {"max_steps": 1, "bf16": dtype == torch.bfloat16}
    arguments = training_arguments(transformers.TrainingArguments, tmp_path, **options)
    loader = Loader(dataset, batch_size=2, accumulate=2)
    trainer = Trainer(model, arguments, train_dataset=loader, batch_loss=uniar_loss)
    trainer.train()
    trainer.evaluate(Loader(dataset))
    assert dtypes == {dtype}


def test_accelerates_precision_needs_no_autocast_of_the_callers(dataset):
    model, dtypes = watched_uniar()
    prepared = Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    forward = prepared.forward
    assert uniar_loss(prepared, collate(Dataset(dataset))).dtype == torch.float32
    assert dtypes == {torch.bfloat16}
    assert prepared.forward == forward


def test_a_dataset_of_another_tokenizer_is_refused(dataset, smollm2):
    model = uniar()
    model.config.name_or_path = smollm2
    with pytest.raises(DatasetError, match="other ids"):
        uniar_loss(model, next(iter(Loader(dataset))))
