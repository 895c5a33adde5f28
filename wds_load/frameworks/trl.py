"""TRL's `SFTTrainer` and `DPOTrainer`, fed by loaders.

The losses, metrics, adapters and reference model stay TRL's. The tokens and batches are the
loader's, and each batch's loss is weighted by its part of the update, as in `Trainer`.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import datasets
import numpy as np
import torch
import trl
from accelerate.utils import gather_object
from tokenizers import Tokenizer
from torch import Tensor

from wds_load.batch.batch import Batch, batches_of
from wds_load.errors import DatasetError, StateError, UsageError
from wds_load.format.bundle import bundle_samples
from wds_load.format.sample import IGNORE_INDEX
from wds_load.frameworks.totals import sum_over_ranks, text_targets
from wds_load.frameworks.trainer import LoaderTrainer
from wds_load.loader import Loader
from wds_load.sampling.limits import Limits

# TRL's settings that a loader cannot obey: the values that ask for nothing, and what to do instead.
_UNHEEDED: dict[str, tuple[tuple[Any, ...], str]] = {
    "packing": ((False,), "give the loader pack=True"),
    "eval_packing": ((False,), "give the loader pack=True"),
    "padding_free": ((False,), "give the loader pack=True"),
    "max_length": ((trl.SFTConfig.max_length,), "build with --max-sequence-length"),
    "chat_template_path": ((), "build with --template"),
    "completion_only_loss": ((True,), "the build decides which tokens have loss"),
    "formatting_func": ((), "build with a --format of your own"),
    "data_collator": ((), "give the loader a transform"),
    "precompute_ref_log_probs": ((False,), "the reference model then runs at each step"),
}
# TRL accepts only a `datasets.Dataset`, whose first row it reads. Finding a chat there, it makes
# the saved model stop at the end of a turn.
_STAND_IN = {"messages": [[{"role": "user", "content": ""}]], "labels": [[IGNORE_INDEX]]}


class _TrlTrainer(LoaderTrainer):
    # TRL's own are wider than transformers declares them.
    args: Any
    model: Any
    train_dataset: Any
    _metrics: dict[str, dict[str, list[float]]]

    def __init__(self, *args: Any, text_only: bool = False, **kwargs: Any) -> None:
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        train, evaluation = given.get("train_dataset"), given.get("eval_dataset")
        for name, (harmless, remedy) in _UNHEEDED.items():
            value = given.get(name, getattr(given.get("args"), name, None))
            if value is not None and value not in harmless:
                raise UsageError(
                    f"{name} is {value!r}, and cannot apply to a loader. Leave it out: {remedy}"
                )
        stand_in = datasets.Dataset.from_dict(_STAND_IN)
        given.update(train_dataset=stand_in, eval_dataset=None if evaluation is None else stand_in)
        super().__init__(**given)
        self._use_loaders(train, evaluation, text_only)
        self._tokens_seen = 0
        if isinstance(train, Loader):
            _check_tokenizer(train, self.processing_class)

    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset

    def _reject_skip_prepare_without_labels(self, *_: Any) -> None:
        """A loader always has labels, and no columns for TRL to look for them in."""

    def _stock_loss(self, model: Any, batch: Batch, inputs: dict[str, Any]) -> Tensor:
        """TRL's own loss, which is a mean over this batch alone."""
        with self._counting(batch):
            return cast(Tensor, super(LoaderTrainer, self).compute_loss(model, inputs))

    @contextmanager
    def _counting(self, batch: Batch) -> Iterator[None]:
        """Keep TRL's metrics right when batches differ in size, or are repeats.

        Its gather of a value for each pair would fail or hang on ranks with unequal batches, and
        it would give every step the same weight in a logged mean.
        """

        def gather(tensor: Tensor) -> Tensor:
            own = tensor.detach().reshape(-1).cpu()
            return torch.cat(gather_object([own[:0] if batch.repeated else own]))

        mode = "train" if self.model.training else "eval"
        logged, self._metrics[mode] = self._metrics[mode], defaultdict(list)
        self.accelerator.gather = gather
        try:
            yield
        finally:
            del self.accelerator.gather
            step, self._metrics[mode] = self._metrics[mode], logged
        lengths = gather(torch.tensor([sum(map(len, s.sequences)) for s in batch.samples]))
        if mode == "train":
            self._tokens_seen += int(lengths.sum()) // self.get_tp_size()
        for name, values in step.items() if len(lengths) else ():
            logged[name] += values * len(lengths)
        # TRL would count a packed row's padding, and each of its rows of positions.
        logged["num_tokens"] = [self._tokens_seen]


class SFTTrainer(_TrlTrainer, trl.SFTTrainer):  # type: ignore[misc]
    """TRL's arguments, with a `Loader` or a `Mixture` to train on and a `Loader` to evaluate on.

    The loss is a mean over all the text targets of an update.
    """

    def _share(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        batch = inputs["batch"]
        return self._text_share(batch, lambda given: self._stock_loss(model, batch, given))


class DPOTrainer(_TrlTrainer, trl.DPOTrainer):  # type: ignore[misc]
    """TRL's arguments, with loaders of preference pairs as the datasets.

    The loss is a mean over all the pairs of an update, and an `sft` term in it over all the
    targets of their chosen sides.
    """

    loss_weights: list[float]

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint and self.args.sync_ref_model:
            raise StateError(
                "sync_ref_model changes the reference model, which no checkpoint holds, so this "
                "run cannot be resumed: start a new one from the checkpoint's weights"
            )
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Fetch an update's batches as Trainer does, and give each the update's counts."""
        update, items = super().get_batch_samples(*args, **kwargs)
        counts = self._count((inputs["batch"] for inputs in update), self.train_dataset)
        return [inputs | counts for inputs in update], items

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        steps = super().get_eval_dataloader(eval_dataset)
        if "sft" in self.loss_types:
            # The index counts a pair's targets together, so the chosen side's take a pass.
            steps.counts = self._count(steps.loader, steps.loader)
        else:
            steps.counts = {"update_samples": len(steps.loader.source)}
        return steps

    def _count(self, batches: Iterable[Batch], loader: Any) -> dict[str, int]:
        """The pairs of an update and the targets of their chosen sides, over all ranks."""
        each = [(len(batch), text_targets(batch)) for batch in batches if not batch.repeated]
        own = [sum(pairs for pairs, _ in each), sum(targets for _, targets in each)]
        pairs, targets = sum_over_ranks(own, loader.world_size, self.args.device)
        return {"update_samples": pairs, "update_chosen_targets": targets}

    def _share(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        batch = inputs["batch"]
        given = self._model_inputs(_both_sides(batch))
        given["completion_mask"] = (given.pop("labels") != IGNORE_INDEX).long()
        of_pairs = len(batch) / max(1, inputs["update_samples"])
        weights = self.loss_weights
        if "sft" in self.loss_types:
            # That term is a mean over tokens, where the others are means over pairs.
            of_targets = text_targets(batch) / max(1, inputs["update_chosen_targets"])
            self.loss_weights = [
                weight * of_targets / of_pairs if kind == "sft" else weight
                for kind, weight in zip(self.loss_types, weights, strict=True)
            ]
        try:
            return self._stock_loss(model, batch, given) * of_pairs
        finally:
            self.loss_weights = weights


def _both_sides(batch: Batch) -> Batch:
    """One batch with a row for each chosen sequence, and then one for each rejected."""
    if (rejected := batch.rejected) is None:
        raise UsageError(
            f"sample {batch.sample_ids[0]} is not a preference pair: build from rows with `chosen` "
            "and `rejected`, or use SFTTrainer"
        )
    if batch.packed:
        raise UsageError("TRL scores one sequence a row: give the loader of pairs no pack=True")
    bundle = bundle_samples(batch.samples + rejected.samples)
    (both,) = batches_of(bundle, Limits(), pair_widths=np.array([batch.input_ids.shape[1]]))
    both.geometry = batch.geometry
    # A transform may have changed these. Filler rows are left out, which TRL would take for pairs.
    for name in ("input_ids", "labels", "attention_mask"):
        rows = [getattr(side, name)[: len(batch)] for side in (batch, rejected)]
        setattr(both, name, torch.cat(rows))
    return both.to(batch.device)


def _check_tokenizer(loader: Loader, processor: Any) -> None:
    catalog = loader.source.catalog
    known = getattr(processor, "tokenizer", processor).get_vocab()
    stored = Tokenizer.from_str(catalog.vocabulary.definition).get_vocab()
    if other := [token for token, number in stored.items() if known.get(token) != number]:
        raise DatasetError(
            f"the dataset was built for {catalog.manifest.model}, and {len(other):,} of its "
            f"tokens, such as {min(other)!r}, have other ids in the trainer's tokenizer: build "
            "with the trained model as --model"
        )
