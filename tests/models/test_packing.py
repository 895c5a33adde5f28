"""A packed sample has the logits that it has alone, or the call is refused."""

import dataclasses

import pytest
import torch
import transformers

from tests.batch.drafting import drafted, talk
from tests.making import build
from tests.models.chats import about, turn, write_chats, write_rows
from tests.models.families import EXPERTS, FAMILIES, RECURRENT, TEXT
from wds_load import DatasetError, Loader
from wds_load.adapters import model_checks, transformers_inputs
from wds_load.batch.batch import shape_batch
from wds_load.format.manifest import Geometry
from wds_load.sampling.batching import Limits

pytestmark = pytest.mark.slow

# The last two are tested inside their models with a vision tower.
ATTENDING = sorted(model_checks.BY_POSITIONS - {"qwen3_vl_text", "qwen3_vl_moe_text"})
MORE = {
    "qwen3_moe": EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": RECURRENT | EXPERTS,
    "qwen3_5_text": RECURRENT,
    "qwen3_5_moe_text": RECURRENT | EXPERTS,
    "gemma2": {"sliding_window": 24},
    "gemma3_text": {"sliding_window": 24},
    "mistral": {"sliding_window": 24},
}


@pytest.fixture
def batch():
    """Of the built-in tokenizer, so that it says nothing of the model."""
    rows = (talk([f"question {'?' * 9 * n}"], ["answer" * (4 - n)]) for n in range(4))
    return shape_batch(drafted(*rows), Limits(token_budget=512, pack=True))


def text_model(kind, attention="sdpa"):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TEXT | MORE.get(kind, {}))
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()


@torch.no_grad()
def leak(model, batch, inputs):
    logits, worst = model(**inputs).logits[0], 0.0
    for sample, (_, column) in zip(batch.samples, batch.places, strict=True):
        alone = model(input_ids=torch.from_numpy(sample.input_ids)[None]).logits[0]
        worst = max(worst, (logits[column:][: len(sample)] - alone).abs().max().item())
    return worst


def by_positions_alone(batch):
    positions = batch.text_position_ids
    return {"input_ids": batch.input_ids, "position_ids": positions, "use_cache": False}


def assert_refused(model, batch, /, **options):
    with pytest.raises((ValueError, DatasetError), match=r"packed (sequences|row)"):
        model(**transformers_inputs(batch, **options))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ATTENDING)
def test_attention_keeps_samples_apart(batch, kind, attention):
    # Gemma 2 has no other.
    model = text_model(kind, "eager" if kind == "gemma2" else attention)
    assert leak(model, batch, transformers_inputs(batch, model=model)) < 2e-4
    assert leak(model, batch, {"input_ids": batch.input_ids}) > 0.1


@pytest.mark.parametrize("kind", ["lfm2", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"])
def test_recurrent_layers_refuse_for_want_of_their_kernels(batch, kind):
    model = text_model(kind)
    assert leak(model, batch, by_positions_alone(batch)) > 0.1
    assert_refused(model, batch, model=model)
    batch.geometry = Geometry(family=f"{kind}, text only")
    assert_refused(model, batch)


def test_the_edges_are_those_of_transformers_own_collator(batch):
    if not model_checks.takes_edges():
        pytest.skip("the edges are given to later versions only")
    rows = [{"input_ids": sample.input_ids.tolist()} for sample in batch.samples]
    padding = batch.input_ids[0, sum(map(len, batch.samples)) :].tolist()
    flatten = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    theirs = flatten([*rows, {"input_ids": padding}])
    ours = transformers_inputs(batch, model=transformers.LlamaConfig())
    for name in ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"):
        torch.testing.assert_close(ours[name], theirs[name])


def test_recurrent_layers_are_refused_where_transformers_may_drop_the_edges(batch, monkeypatch):
    monkeypatch.setattr(model_checks, "transformers_version", lambda: (5, 2))
    assert "seq_idx" not in transformers_inputs(batch, model=transformers.LlamaConfig())
    batch.geometry = Geometry(family="lfm2, text only")
    with pytest.raises(DatasetError, match=r"before transformers 5\.27"):
        transformers_inputs(batch)


@pytest.mark.parametrize("name", [name for name in FAMILIES if " " not in name])
@pytest.mark.parametrize("vision", ["pixels", "none"])
def test_text_alone_under_each_family(tiny, name, vision, tmp_path):
    family = tiny(name)
    rows = [{"messages": [turn("user", "Why?" * n), turn("assistant", "So.")]} for n in (1, 5, 9)]
    source = write_rows(tmp_path, rows)
    dataset = build(source, tmp_path / "out", "--vision", vision, model=family.folder)
    (batch,) = Loader(dataset, token_budget=512, pack=True)
    if name.startswith("qwen3_5"):
        assert_refused(family.model, batch)
    else:
        assert leak(family.model, batch, transformers_inputs(batch)) < 2e-4


def test_the_model_that_is_given_beats_the_datasets(tiny, batch):
    qwen, llama = tiny("qwen2_5_vl").model, text_model("llama")
    assert leak(qwen, batch, by_positions_alone(batch)) > 0.1
    wrapped = torch.nn.DataParallel(qwen)
    for given in (qwen, qwen.config, wrapped):
        assert leak(qwen, batch, transformers_inputs(batch, model=given)) < 2e-4
    batch.geometry = Geometry(family="qwen2_5_vl")
    assert leak(llama, batch, transformers_inputs(batch, model=llama)) < 2e-4


def test_a_dataset_that_names_no_family_is_known_by_qwen2s_patches(tiny, batch):
    batch.geometry = dataclasses.replace(Geometry(), patch=14)
    assert leak(tiny("qwen2_5_vl").model, batch, transformers_inputs(batch)) < 2e-4


def test_a_model_that_is_not_known_is_refused_by_name(batch):
    with pytest.raises(DatasetError, match="a bloom model is not known"):
        transformers_inputs(batch, model=transformers.BloomConfig())
    with pytest.raises(TypeError, match="model is a Linear"):
        transformers_inputs(batch, model=torch.nn.Linear(1, 1))


@pytest.mark.parametrize(("family", "said"), [("", "names no model"), ("mpt, text only", "a mpt")])
def test_with_no_model_the_datasets_own_must_be_known(batch, family, said):
    batch.geometry = Geometry(family=family)
    with pytest.raises(DatasetError, match=said):
        transformers_inputs(batch)


def test_gpt2s_flash_attention_is_refused_where_it_mixes_samples(batch, monkeypatch):
    config = transformers.GPT2Config(attn_implementation="flash_attention_2")
    monkeypatch.setattr(model_checks, "transformers_version", lambda: (4, 57))
    with pytest.raises(DatasetError, match="GPT-2's flash attention"):
        transformers_inputs(batch, model=config)
    monkeypatch.setattr(model_checks, "transformers_version", lambda: (5, 27))
    assert transformers_inputs(batch, model=config)["max_length_q"]


def test_a_tower_of_tiles_is_not_handed_the_texts_edges(tiny, tmp_path):
    family = tiny("llava")
    source = write_chats(tmp_path, [about((40, 40)), about()])
    (batch,) = Loader(build(source, tmp_path / "out", model=family.folder), batch_size=2, pack=True)
    assert "cu_seq_lens_q" not in transformers_inputs(batch, model=family.model)


def test_gemma3s_images_are_refused_under_flash_attention(tiny, tmp_path):
    folder = tiny("gemma3").folder
    (batch,) = Loader(build(write_chats(tmp_path, [about((9, 9))]), tmp_path / "out", model=folder))
    config = transformers.AutoConfig.from_pretrained(folder)
    config._attn_implementation = "flash_attention_2"
    with pytest.raises(ValueError, match="flash attention drops the mask"):
        transformers_inputs(batch, model=config)
