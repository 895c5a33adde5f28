"""UniAR's loss and log-probabilities, against each sample run alone."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.adapters.models import qwen3_vl
from tests.adapters.uniar_stand_in import slow_log_probs, uniar
from tests.batch.drafting import varied
from tests.batch.test_shapes import every_shape
from tests.synthetic import write_dataset
from wds_load import DatasetError, Loader, collate
from wds_load.adapters import (
    causal_mask,
    uniar_freeze_encoder,
    uniar_log_probs,
    uniar_loss,
)
from wds_load.batch.batch import shape_batch
from wds_load.errors import UsageError
from wds_load.format.manifest import CodeSpec


@pytest.fixture(scope="module")
def samples():
    return varied()


@pytest.fixture(scope="module")
def alone(samples):
    model = uniar("eager")
    return [slow_log_probs(model, sample) for sample in samples]


def placed(batch, each):
    grid = torch.zeros(batch.input_ids.shape)
    for (row, column), own in zip(batch.places, each, strict=True):
        grid[row, column : column + len(own)] = own
    return grid


@every_shape
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_every_position_is_as_in_its_sample_alone(samples, alone, limits, attention):
    model, batch = uniar(attention), shape_batch(samples, limits)
    for mask in (None, causal_mask(batch, torch.bool)):
        found = uniar_log_probs(model, batch, mask)
        torch.testing.assert_close(found, placed(batch, alone), rtol=1e-5, atol=1e-4)
    text = torch.cat([own[s.labels != -100] for own, s in zip(alone, samples, strict=True)])
    codes = torch.cat(
        [own[s.generated_sequence_mask] for own, s in zip(alone, samples, strict=True)]
    )
    expected = -text.mean() - 0.5 * codes.mean() / 1024
    torch.testing.assert_close(uniar_loss(model, batch, code_weight=0.5), expected)


def like_flash(module, query, key, value, mask, position_ids, **_):
    """It takes no mask of pairs, and parts a single row wherever the positions restart."""
    assert mask is None and position_ids.ndim == 2
    starts = (position_ids[0] == 0).nonzero()[1:, 0] if len(query) == 1 else []
    parts = zip(*(each.tensor_split(starts, 2) for each in (query, key, value)), strict=True)
    attended = [scaled_dot_product_attention(*p, is_causal=True, enable_gqa=True) for p in parts]
    return torch.cat(attended, 2).transpose(1, 2), None


@every_shape
def test_flash_attention_gets_positions_and_no_mask(samples, alone, limits, monkeypatch):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "flash_attention_2", like_flash)
    model, batch = uniar(), shape_batch(samples, limits)
    model.config.text_config._attn_implementation = "flash_attention_2"
    found = uniar_log_probs(model, batch)
    torch.testing.assert_close(found, placed(batch, alone), rtol=1e-5, atol=1e-4)
    with pytest.raises(UsageError, match="sdpa"):
        uniar_log_probs(model, batch, causal_mask(batch))


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_close(samples, autocast):
    model, batch = uniar(), collate(samples)
    exact = uniar_loss(model, batch)
    with torch.autocast("cpu", torch.bfloat16, autocast):
        loss = uniar_loss(model if autocast else model.bfloat16(), batch)
    assert loss.dtype == torch.float32 and 0 < abs(loss - exact) < 0.01 * exact


def test_every_weight_but_the_encoders_gets_a_gradient_from_any_batch(samples):
    model = uniar()
    uniar_freeze_encoder(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    uniar_loss(model, collate(samples)).backward()
    assert all(parameter.grad.any() for parameter in trained)
    model.zero_grad()
    repeated = collate(samples[3:])
    repeated.repeated = True
    (loss := uniar_loss(model, repeated)).backward()
    assert loss == 0 and not any(parameter.grad.any() for parameter in trained)
    assert not {"forward", "visual_transformer_pred"} & {*vars(model), *vars(model.model.visual)}


def test_what_cannot_be_scored_is_refused(samples):
    with pytest.raises(UsageError, match="vistok_pred"):
        uniar_loss(qwen3_vl(), collate(samples))
    with pytest.raises(UsageError, match="prompts"):
        uniar_loss(uniar(), collate(samples).prompts())
    with pytest.raises(DatasetError, match="--model"):
        uniar_loss(uniar(), collate(varied(codes=CodeSpec("bits", (2, 8, 64)))))


def test_the_shares_of_an_update_add_up_to_its_mean_as_every_recipe_expects(samples, tmp_path):
    model, source = uniar(), write_dataset(tmp_path / "data", samples)
    loaders = [Loader(source, batch_size=1, accumulate=3, rank=r, world_size=2) for r in range(2)]
    shares = [uniar_loss(model, batch) for loader in loaders for batch in loader]
    assert len(shares) == 6
    torch.testing.assert_close(sum(shares), uniar_loss(model, collate(samples)))
