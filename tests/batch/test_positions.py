"""Three-axis positions against transformers' own, on Qwen3-VL's real tokens."""

import inspect

import pytest
import torch

from tests.adapters.models import qwen3_vl
from wds_load import Loader


@pytest.mark.parametrize("options", [{}, {"pack": True}, {"buckets": True}])
@pytest.mark.slow
def test_positions_are_those_of_each_sample_alone(photo_dataset, options):
    model = qwen3_vl(real_tokens=True).model

    def reference(sample):
        ids = torch.from_numpy(sample.input_ids)[None]
        arguments = {"image_grid_thw": torch.from_numpy(sample.image_grid_thw)}
        if "mm_token_type_ids" in inspect.signature(model.get_rope_index).parameters:
            arguments["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
        return model.get_rope_index(ids, **arguments)[0][:, 0]

    grids = []
    for whole in Loader(photo_dataset, token_budget=2048, **options):
        for batch in (whole, whole.prompts()):
            assert batch.position_ids.shape == (3, *batch.input_ids.shape)
            for sample, (row, column) in zip(batch.samples, batch.places, strict=True):
                ours = batch.position_ids[:, row, column : column + len(sample)]
                assert torch.equal(ours, reference(sample))
        grids += whole.image_grid_thw.tolist()
    assert len(grids) == 88
    assert any(h > w for _, h, w in grids) and any(h < w for _, h, w in grids)
