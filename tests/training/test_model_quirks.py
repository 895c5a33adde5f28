"""A router's loss, an end token and a model that cannot draw, in trainers and in a plain loop."""

import copy
import pickle

import pytest
import torch
import transformers

from tests.adapters.models import TEXT, llama, qwen3_vl
from tests.making import build, cell, picture, write_parquet
from tests.training.tuning import built, row, trainer_for
from wds_load import Dataset, DatasetError, Loader, Mixture
from wds_load.adapters import transformers_inputs

pytestmark = pytest.mark.slow


def mixtral():
    torch.manual_seed(0)
    router = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(vocab_size=264, **TEXT, **router)
    )


def copies(folder, kind):
    """A router's loss is no sum over samples, but it is the same for any number of equal ones."""
    source = built(folder, [row(3, kind) | {"id": f"{n}"} for n in range(4)])
    assert len(Dataset(source)) == 4
    return source


@pytest.mark.parametrize("kind", ["default", "sft", "dpo"])
def test_a_trainers_router_loss_does_not_grow_with_the_accumulation(kind, tmp_path):
    source, weights = copies(tmp_path, kind), []
    for steps in (1, 4):
        loader = Loader(source, batch_size=4 // steps, accumulate=steps)
        settings = {"gradient_accumulation_steps": steps, "max_steps": 1}
        trainer = trainer_for(kind, source, tmp_path, loader, new_model=mixtral, **settings)
        trainer.train()
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights)


def test_a_loops_router_loss_is_that_of_one_large_batch(tmp_path):
    source, model = copies(tmp_path, "sft"), mixtral()
    (whole,) = Loader(source, batch_size=4)
    expected = model(input_ids=whole.input_ids, labels=whole.labels).loss
    update = list(Loader(source, batch_size=1, accumulate=5))
    assert update[-1].repeated
    for own in (model, copy.deepcopy(model)):
        losses = [own(**transformers_inputs(batch, model=own)).loss for batch in update]
        torch.testing.assert_close(sum(losses), expected)
    with pytest.raises(ValueError, match="the model itself"):
        transformers_inputs(update[0], model=model.config)


@pytest.mark.parametrize("from_worker", [False, True])
def test_a_loops_model_stops_on_the_token_that_ends_its_answers(tmp_path, from_worker):
    loader, model = Loader(built(tmp_path, [row(3, "sft")])), llama()
    (batch,) = loader
    model.generation_config.eos_token_id = 5
    transformers_inputs(pickle.loads(pickle.dumps(batch)) if from_worker else batch, model=model)
    model.save_pretrained(tmp_path)
    saved = transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id
    assert saved[0] == 5 and batch.labels[batch.labels != -100][-1] in saved


def test_a_model_that_only_reads_is_not_asked_to_draw(tmp_path):
    rows = write_parquet(tmp_path / "rows.parquet", [{"image": cell(picture()), "caption": "A."}])
    source, model = build(rows, tmp_path / "out", "--vision", "pixels"), qwen3_vl()

    def inputs(view):
        return transformers_inputs(next(iter(Mixture({"d": source}, {view: 1}))), model=model)

    assert model(**inputs("d/i2t")).loss.isfinite()
    for view in ("d/t2i", "d/chat_t2i"):
        with pytest.raises(DatasetError, match="would learn no picture"):
            inputs(view)


@pytest.mark.parametrize(
    ("answers", "passes"),
    [
        ([{"content": "<image>"}], False),
        ([{"content": "Which?", "weight": 0}, {"content": "<image>"}], False),
        ([{"content": "Which?"}, {"content": "<image>"}], True),
        ([{"content": "<image>There."}], True),
    ],
)
def test_nor_is_it_given_a_chat_that_teaches_only_a_picture(tmp_path, answers, passes):
    asked = {"role": "user", "content": "Draw."}
    messages = [turn for answer in answers for turn in (asked, {"role": "assistant"} | answer)]
    messages = [{"weight": 1} | message for message in messages]
    rows = [{"messages": messages, "images": [cell(picture())]}]
    source = write_parquet(tmp_path / "rows.parquet", rows)
    (batch,) = Loader(build(source, tmp_path / "out", "--vision", "pixels"))
    assert "labels" not in transformers_inputs(batch.prompts())
    if passes:
        assert torch.equal(transformers_inputs(batch)["labels"], batch.labels)
    else:
        with pytest.raises(DatasetError, match="would learn no picture"):
            transformers_inputs(batch)
