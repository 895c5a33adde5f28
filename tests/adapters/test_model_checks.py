"""The loss is a share of its update's, and a model that would train on nonsense is refused."""

import pickle
from dataclasses import dataclass

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

from tests.adapters.models import TEXT, llama, qwen3_vl
from tests.batch.drafting import drafted, talk
from tests.batch.test_pairs import ROWS, WORDED
from tests.making import build, cell, picture, write_parquet
from wds_load import Dataset, DatasetError, Loader, collate
from wds_load.adapters import transformers_inputs
from wds_load.adapters.model_checks import check_model, check_tokenizer


@pytest.fixture(scope="module")
def sums(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sums")
    rows = [{"question": f"{n} + {n}?", "answer": f"{2 * n}" + " so" * n} for n in range(7)]
    return build(write_parquet(folder / "rows.parquet", rows), folder / "out")


@pytest.fixture
def batch(sums):
    return next(iter(Loader(sums)))


def gradient(model, losses):
    model.zero_grad()
    sum(losses).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize(("ranks", "accumulate"), [(1, 7), (2, 4), (8, 1)])
def test_the_ranks_average_gradient_is_that_of_the_updates_mean(sums, batch, ranks, accumulate):
    model = llama()
    expected = gradient(model, [model(input_ids=batch.input_ids, labels=batch.labels).loss])
    settings = {"batch_size": 1, "world_size": ranks, "accumulate": accumulate}
    update = [own for rank in range(ranks) for own in Loader(sums, rank=rank, **settings)]
    assert sum(own.repeated for own in update) == ranks * accumulate - 7
    losses = [model(**transformers_inputs(own, model=model)).loss / ranks for own in update]
    torch.testing.assert_close(gradient(model, losses), expected)


@dataclass
class Totals:
    text: int
    visual: int = 0


def test_the_losses_of_a_pairs_sides_add_up_to_the_mean_over_both():
    model, pairs = llama(), collate(drafted(*(talk(*row) for row in WORDED)))
    pairs.totals = Totals(pairs.count_targets()[0])
    sides = pairs, pairs.rejected
    total = sum(model(**transformers_inputs(side, text_only=True)).loss for side in sides)
    ids, labels = (torch.cat([getattr(s, name) for s in sides]) for name in ("input_ids", "labels"))
    torch.testing.assert_close(total, model(input_ids=ids, labels=labels).loss)


def test_words_may_be_preferred_to_a_picture():
    _, picture_alone, _ = ROWS[2]
    pairs = collate(drafted(talk(["Where?"], ["Left."], picture_alone)))
    for side in (pairs, pairs.rejected):
        assert torch.equal(transformers_inputs(side, text_only=True)["labels"], side.labels)


def test_only_a_training_loss_reads_the_totals():
    batch = collate(drafted(talk(["Why?"], ["So."])))
    batch.totals = "which has no counts"
    transformers_inputs(batch.to("meta").prompts())
    repr(pickle.loads(pickle.dumps(batch)))
    assert "num_items_in_batch" not in transformers_inputs(batch, own_mean=True)
    with pytest.raises(AttributeError):
        transformers_inputs(batch)


class OwnMean(transformers.LlamaForCausalLM):
    def forward(self, labels=None, **inputs):
        output = super().forward(**inputs)
        if labels is not None:
            output.loss = self.loss_function(output.logits, labels, self.config.vocab_size)
        return output


def test_a_model_that_ignores_the_divisor_is_refused_where_that_matters(sums, batch):
    model = OwnMean(llama().config)
    expected = model(**transformers_inputs(batch, model=model)).loss
    update = list(Loader(sums, batch_size=4, accumulate=2))
    with pytest.raises(ValueError, match="OwnMean ignores num_items_in_batch"):
        transformers_inputs(update[0], model=model)
    means = [model(**transformers_inputs(own, model=model, own_mean=True)).loss for own in update]
    shares = [own.loss(mean * own.count_labels()) for own, mean in zip(update, means, strict=True)]
    torch.testing.assert_close(sum(shares), expected)


@pytest.mark.parametrize("as_config", [False, True])
def test_qwen3_vl_is_right_or_refused(sums, batch, as_config):
    model = qwen3_vl()
    given = model.config if as_config else model
    update = Loader(sums, batch_size=4, accumulate=2)
    if transformers.__version__ < "5":
        with pytest.raises(ValueError, match="ignores num_items_in_batch"):
            transformers_inputs(next(iter(update)), model=given)
        return
    shares = [model(**transformers_inputs(own, model=given)).loss for own in update]
    torch.testing.assert_close(sum(shares), model(**transformers_inputs(batch)).loss)


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [torch.nn.DataParallel, torch.compile, with_lora])
def test_a_wrapped_model_is_seen_through(sums, wrap):
    part = next(iter(Loader(sums, batch_size=4, accumulate=2, pack=True)))
    assert "position_ids" in transformers_inputs(part, model=wrap(llama()))
    with pytest.raises(ValueError, match="OwnMean ignores"):
        transformers_inputs(part, model=torch.nn.DataParallel(wrap(OwnMean(llama().config))))


def own_tokenizer(sums, added=()):
    backend = Tokenizer.from_str(Dataset(sums).catalog.vocabulary.definition)
    backend.add_special_tokens(list(added))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def other_tokenizer():
    words = models.WordLevel({f"word{number}": number for number in range(264)}, "word0")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))


def saved_with(tokenizer, folder):
    llama(vocabulary=320).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return transformers.LlamaForCausalLM.from_pretrained(folder)


def test_a_checkpoints_own_tokenizer_is_compared(sums, batch, tmp_path):
    transformers_inputs(batch, model=saved_with(own_tokenizer(sums, ["<new>"]), tmp_path / "tuned"))
    other = saved_with(other_tokenizer(), tmp_path / "other")
    for _ in range(2):
        with pytest.raises(DatasetError, match=r"built for builtin.* other ids in .*other's"):
            transformers_inputs(batch, model=other)


def test_a_tokenizer_is_compared_with_a_batch_or_a_catalog(sums, batch):
    for source in (batch, Dataset(sums).catalog):
        check_tokenizer(source, own_tokenizer(sums, ["<new>"]))
        with pytest.raises(DatasetError, match="other ids in the trainer's tokenizer"):
            check_tokenizer(source, other_tokenizer())


@pytest.mark.parametrize(
    ("settings", "refusal"),
    [
        ({"vocab_size": 512}, None),
        ({"vocab_size": 9000, "eos_token_id": [2, 258]}, None),
        ({"vocab_size": 9000}, "9,000 and another end token"),
        ({"vocab_size": 200}, "the model has 200 embeddings"),
        ({"max_position_embeddings": 16}, "the model's context is 16"),
        (
            {"max_position_embeddings": 16, "rope_scaling": {"rope_type": "yarn", "factor": 8.0}},
            None,
        ),
    ],
)
def test_a_config_alone_is_judged_also_by_a_batch_from_a_worker(batch, settings, refusal):
    config = transformers.LlamaConfig(**TEXT | {"vocab_size": 264} | settings)
    batch = pickle.loads(pickle.dumps(batch))
    if refusal is None:
        assert "labels" in transformers_inputs(batch, model=config)
        return
    with pytest.raises(DatasetError, match=refusal):
        transformers_inputs(batch, model=config)


def test_max_sequence_tokens_lets_a_sample_pass_the_context(batch):
    batch.max_sequence_tokens = 100
    config = transformers.LlamaConfig(vocab_size=264, max_position_embeddings=16)
    assert transformers_inputs(batch, model=config)["input_ids"].shape[1] > 16


def test_another_image_token_is_refused(tmp_path):
    rows = [{"image": cell(picture()), "caption": "a blur"}]
    source = write_parquet(tmp_path / "rows.parquet", rows)
    (batch,) = Loader(build(source, tmp_path / "out", "--vision", "pixels"))
    config = qwen3_vl().config
    check_model(batch, config)
    check_model(batch, torch.nn.Linear(1, 1))
    config.image_token_id = 7
    check_model(batch, config, text_only=True)
    with pytest.raises(DatasetError, match=r"image token is 261.* is 7"):
        check_model(batch, config)
