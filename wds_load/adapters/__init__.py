"""Batches and samples in the forms that other trainers take: see `docs/adapters.md`.

None of those trainers is imported until its adapter is called.
"""

from wds_load.adapters.bagel import BagelDataset
from wds_load.adapters.tinker import tinker_datum, tinker_datums, tinker_totals
from wds_load.adapters.transformers import transformers_inputs
from wds_load.adapters.uniar import uniar_inputs

__all__ = [
    "BagelDataset",
    "tinker_datum",
    "tinker_datums",
    "tinker_totals",
    "transformers_inputs",
    "uniar_inputs",
]
