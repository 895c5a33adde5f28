"""What UniAR's two generators are given, by a model that replies as the samples do."""

from types import SimpleNamespace

import pytest
import torch

from tests.adapters.uniar_stand_in import own_positions, uniar
from tests.batch.drafting import IM_END, IMAGE_PAD, VISION_START, varied
from wds_load import collate
from wds_load.adapters import uniar_from_codes, uniar_generate
from wds_load.errors import UsageError
from wds_load.layout.settings import LayoutSettings
from wds_load.layout.vocabulary import builtin_vocabulary

TOKENIZER = SimpleNamespace(decode=builtin_vocabulary().decode, eos_token_id=IM_END)


def reciting(samples):
    """Its generators have UniAR's arguments, and check that these are a start of some sample."""
    model = uniar()

    def recognise(ids, mask, bits, grids):
        assert mask[:, -1].all()
        found, own_bits, own_grids = [], [], []
        for row in (own[kept.bool()].tolist() for own, kept in zip(ids, mask, strict=True)):
            (sample,) = [s for s in samples if s.input_ids[: len(row)].tolist() == row]
            before = [image for image in sample.images if image.span.end <= len(row)]
            own_bits += sample.visual_codes[: row.count(IMAGE_PAD)].tolist()
            own_grids += [[*image.grid.thw] for image in before]
            found.append((sample, len(row), len(before)))
        assert (
            (bits.tolist(), grids.tolist()) == (own_bits, own_grids) if own_bits else bits is None
        )
        if own_bits:
            assert len(model.model.visual(bits, grid_thw=grids)[0]) == len(bits)
        return found

    def generate(input_ids, attention_mask, pixel_values, image_grid_thw, **options):
        assert IMAGE_PAD in options["suppress_tokens"] and options["do_sample"] is False
        new = []
        for sample, length, _ in recognise(input_ids, attention_mask, pixel_values, image_grid_thw):
            rest = sample.input_ids[length:].tolist()
            stop = next(n for n, token in enumerate(rest, 1) if token in options["eos_token_id"])
            new.append(torch.tensor(rest[:stop][: options["max_new_tokens"]]))
        new = torch.nn.utils.rnn.pad_sequence(new, True, options["pad_token_id"])
        return torch.cat([input_ids, new], 1)

    def generate_visual(prefix_input_ids, attention_mask, pos_ids_image, pos_ids_all, **options):
        given = options["pixel_values"], options["input_image_grid_thw"]
        count, drawn = options["image_token_num"], []
        for row, (sample, length, number) in enumerate(
            recognise(prefix_input_ids, attention_mask, *given)
        ):
            ids, grids = sample.input_ids[: length + count], sample.image_grid_thw[: number + 1]
            expected = own_positions(model, torch.tensor(ids)[None], None, torch.tensor(grids))
            assert torch.equal(pos_ids_all[:, row, -len(ids) :], expected[:, 0])
            assert torch.equal(pos_ids_image[:, row], expected[:, 0, length:])
            span = sample.images[number].code_span
            drawn.append(torch.tensor(sample.visual_codes[span.start : span.end]).long())
        assert pos_ids_all.shape[2] == prefix_input_ids.shape[1] + count
        return torch.stack(drawn)

    model.generate, model.generate_visual = generate, generate_visual
    return model


def replies(samples, **options):
    prompts = collate(samples).prompts()
    return uniar_generate(reciting(samples), prompts, TOKENIZER, do_sample=False, **options)


def test_replies_with_one_zero_and_three_images():
    samples = varied()
    for sample, reply in zip(samples, replies(samples), strict=True):
        assert reply.input_ids == sample.input_ids[sample.prefix_length :].tolist()
        drawn = [image for image in sample.images if image.generated]
        assert [i.shape[:2] for i in reply.images] == [(i.grid.rows, i.grid.cols) for i in drawn]
        bits = [position for image in reply.images for position in image.flatten(0, 1).tolist()]
        assert bits == sample.visual_codes[sample.generated_flat_mask].tolist()


def test_an_image_that_is_not_announced_has_the_given_size():
    (reply,) = replies(varied(layout=LayoutSettings(scaffold=""))[:1], grid=(3, 2))
    assert reply.images[0].shape == (3, 2, 4, 4, 64)
    scaffold = "[{cols}x{rows}]"
    (reply,) = replies(varied(layout=LayoutSettings(scaffold=scaffold))[:1], scaffold=scaffold)
    assert reply.images[0].shape == (3, 2, 4, 4, 64)


@pytest.mark.parametrize(("spare", "kept"), [(-3, -3), (0, 0), (6, 0), (7, 7), (9, 9)])
def test_a_reply_keeps_to_its_limit_and_holds_no_part_of_an_image(spare, kept):
    (sample,) = samples = varied()[:1]
    whole = sample.input_ids[sample.prefix_length :].tolist()
    opened = whole.index(VISION_START) + 1
    (reply,) = replies(samples, max_new_tokens=opened + spare)
    assert reply.input_ids == whole[: opened + kept] and len(reply.images) == (kept > 0)


def test_a_batch_with_its_answers_is_refused():
    with pytest.raises(UsageError, match="prompts"):
        uniar_generate(uniar(), collate(varied()), TOKENIZER)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_layers_for_codes_are_causal_and_skip_padding(attention):
    model, hidden = uniar(attention), torch.randn(1, 6, 32)
    # With one layer, the last place would not show a mask that is not causal.
    model.visual_decoder.append(model.visual_decoder[0])
    positions, causal = torch.arange(6).expand(3, 1, 6), torch.ones(1, 1, 4, 4).tril().log()
    expected = model.visual_transformer_pred(hidden[:, 2:], causal, positions[..., 2:])
    with uniar_from_codes(model):
        found = model.visual_transformer_pred(
            hidden, position_ids=positions, attention_mask=torch.tensor([[0, 0, 1, 1, 1, 1]])
        )
    torch.testing.assert_close(found, expected)
