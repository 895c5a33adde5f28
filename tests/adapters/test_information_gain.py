"""Information gain and its parts."""

from dataclasses import replace

import pytest
import torch

from tests.adapters.uniar_stand_in import slow_log_probs, uniar
from tests.batch.drafting import varied
from tests.batch.test_shapes import every_shape
from wds_load import collate
from wds_load.adapters import (
    blinded_mask,
    causal_mask,
    information_gain,
    sum_targets,
    uniar_log_probs,
)
from wds_load.batch.batch import shape_batch
from wds_load.errors import UsageError
from wds_load.format.spans import Span


def columns(spans):
    return [column for span in spans for column in range(span.start, span.end)]


def scorer(model):
    return lambda batch, mask: uniar_log_probs(model, batch, mask)


@pytest.fixture(scope="module")
def samples():
    return varied()


@pytest.fixture(scope="module")
def each_alone(samples):
    """For each event, its target's log-probability with its source and without."""
    model, found = uniar("eager"), []
    for sample in samples:
        for event in sample.transitions:
            source, target = map(
                columns, (event.source_sequence_spans, event.target_sequence_spans)
            )
            found.append([slow_log_probs(model, sample, h)[target].sum() for h in ((), {*source})])
    return torch.tensor(found)


@every_shape
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_it_equals_each_event_run_alone(samples, each_alone, limits, attention):
    batch = shape_batch(samples, limits)
    with torch.no_grad():
        found = information_gain(batch, batch.transitions, scorer(uniar(attention)))
    assert [event.sample_index for event in found.events] == [0, 0, 2, 2, 2, 2, 2]
    assert found.steps[[0, 1, 6]].tolist() == [6, len("<so>left."), len("far.")]
    both = torch.stack([found.with_source, found.without_source], 1)
    torch.testing.assert_close(both, each_alone, rtol=1e-6, atol=1e-3)
    assert found.gain.all() and found.gain.abs().median() > 0.5


def test_it_is_zero_for_a_model_that_cannot_see_the_source(samples):
    model, batch = uniar(), collate(samples)
    for event in batch.transitions[0]:
        never = blinded_mask(batch, [event])

        def blind(batch, mask, never=never):
            return uniar_log_probs(model, batch, torch.minimum(mask, never))

        assert information_gain(batch, [event], blind).gain.tolist() == [0]
    for layer in [*model.model.language_model.layers, *model.visual_decoder]:
        layer.self_attn.o_proj.weight.data.zero_()
    assert information_gain(batch, batch.transitions, scorer(model)).gain.tolist() == [0] * 7


def test_nothing_of_a_blinded_source_reaches_its_target(samples):
    model, batch = uniar(), collate(samples[:1])
    before = information_gain(batch, batch.transitions, scorer(model))
    for number, event in enumerate(batch.transitions[0]):
        changed = collate(samples[:1])
        if event.direction == "text_to_visual":
            changed.input_ids[0, columns(event.source_sequence_spans)] = 7
        else:
            changed.visual_codes_packed = changed.visual_codes_packed.clone()
            changed.visual_codes_packed[2:] ^= 255
        after = information_gain(changed, [event], scorer(model))
        assert after.without_source == before.without_source[number]
        assert after.with_source != before.with_source[number]


def test_a_small_step_raises_the_gain_by_what_its_gradient_says(samples):
    model, batch = uniar(), collate(samples[:1])

    def gain():
        return information_gain(batch, batch.transitions, scorer(model)).gain.sum()

    (before := gain()).backward()
    squares = sum(p.grad.square().sum() for p in model.parameters() if p.grad is not None)
    torch.optim.SGD(model.parameters(), 0.1 / squares.item(), maximize=True).step()
    assert (gain() - before).item() == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize("repeated", [False, True])
def test_ranks_can_make_equally_many_passes_all_in_the_graph(samples, repeated):
    batch, outputs = collate(samples), []
    batch.repeated = repeated

    def log_probs(batch, mask):
        outputs.append(torch.ones(batch.input_ids.shape, requires_grad=True))
        return outputs[-1]

    found = information_gain(batch, batch.transitions, log_probs, passes=6)
    found.gain.sum().backward()
    assert len(outputs) == 7 and all(output.grad is not None for output in outputs)
    assert len(found.events) == len(found.gain) == (0 if repeated else 7)
    with pytest.raises(UsageError, match="5 events"):
        information_gain(batch, collate(samples).transitions, log_probs, passes=4)


@every_shape
def test_the_masks(samples, limits):
    batch = shape_batch(samples, limits)
    rows, length = batch.input_ids.shape
    expected = torch.eye(length, dtype=torch.bool).repeat(rows, 1, 1, 1)
    for sample, (row, start) in zip(samples, batch.places, strict=True):
        for token in range(start, start + len(sample)):
            expected[row, 0, token, start:token] = True
    assert torch.equal(causal_mask(batch, torch.bool), expected)
    event = batch.transitions[2][1]
    for column in columns(event.source_sequence_spans):
        expected[batch.places[2][0], 0, column + 1 :, column] = False
    added = blinded_mask(batch, [event], torch.bfloat16)
    assert added.dtype == torch.bfloat16 and torch.equal(added.exp(), expected.bfloat16())


@every_shape
def test_sums_over_codes_leave_out_the_given_images(samples, limits):
    batch = shape_batch(samples, limits)
    # Each generated position scores its own row of `visual_codes`.
    scores = batch.generated_flat_mask.nonzero()[:, 0].float()
    grid = torch.full(batch.input_ids.shape, torch.nan)
    grid.masked_scatter_(batch.generated_sequence_mask, scores)
    events = batch.selected_events(seed=0, update=0, max_visual_to_text=0)
    # An image that follows another has a scaffold before it, which is no source.
    expected = [sum(range(2, 8)), 10, sum(range(17, 21))]
    assert sum_targets(batch, events, grid).tolist() == expected


def test_events_of_another_batch_and_shifted_scores_are_refused(samples):
    batch = collate(samples)
    own = batch.transitions[0][0]
    beyond = replace(own, source_sequence_spans=(Span(0, 10_000),))
    for events in (samples[0].transitions, collate(samples[2:]).transitions, [beyond]):
        with pytest.raises(UsageError, match="not of this batch"):
            blinded_mask(batch, events)
    with pytest.raises(UsageError, match="like input_ids"):
        sum_targets(batch, [own], torch.zeros(batch.input_ids[:, 1:].shape))
    with pytest.raises(UsageError, match="int64"):
        causal_mask(batch, torch.int64)
