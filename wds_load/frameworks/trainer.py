"""transformers' `Trainer`, fed by loaders.

The stock one would split the batches again, replay an epoch to resume, and average losses over
batches of unequal sizes.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from wds_load.adapters.transformers import transformers_inputs
from wds_load.batch.batch import Batch
from wds_load.errors import UsageError
from wds_load.format.sample import IGNORE_INDEX
from wds_load.frameworks.trainer_steps import EvaluationSteps, Resume, TrainingSteps
from wds_load.loader import Loader


class LoaderTrainer(transformers.Trainer):
    """What `Trainer` and the TRL trainers share. Each calls `_use_loaders`, and has `_share`."""

    def _use_loaders(self, train: Any, evaluation: Any, text_only: bool) -> None:
        if self.compute_loss_func or self.compute_metrics:
            raise UsageError(
                "compute_loss_func and compute_metrics would never be called: leave them out, and "
                "give a loss of your own to wds_load.frameworks.trainer.Trainer as batch_loss"
            )
        if self.args.n_gpu > 1:
            raise UsageError("a batch cannot be split among GPUs: start one process a GPU")
        self.train_dataset, self.eval_dataset = train, evaluation
        self._text_only, self.args.ignore_data_skip = text_only, True
        self.add_callback(Resume(train))

    def _share(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """The part of its update's loss that is due to `inputs["batch"]`."""
        raise NotImplementedError

    def _model_inputs(self, batch: Batch) -> dict[str, Any]:
        """The model's inputs without `num_items_in_batch`, so that its loss is a batch's mean."""
        given = transformers_inputs(batch, text_only=self._text_only, model=self.model)
        del given["num_items_in_batch"]
        return given

    def _text_share(self, batch: Batch, mean_loss: Callable[[dict[str, Any]], Tensor]) -> Tensor:
        """`mean_loss` of the model's inputs, weighted by the batch's part of its update's targets.

        Weighting a mean serves the models that ignore `num_items_in_batch`, and keeps an auxiliary
        loss, such as a router's, from growing with the accumulation.
        """
        if batch.rejected is not None:
            raise UsageError(
                f"sample {batch.sample_ids[0]} is a preference pair, and this loss is for single "
                "sequences: use wds_load.frameworks.trl.DPOTrainer"
            )
        given = self._model_inputs(batch)
        targets: Tensor = (given["labels"][:, 1:] != IGNORE_INDEX).sum()
        # The mean over no targets is NaN.
        mean = mean_loss(given).where(targets > 0, 0)
        return mean.float() * targets / max(1, batch.update_text_targets or 0)

    def get_train_dataloader(self) -> Any:
        loader: Any = self.train_dataset
        steps = self.args.gradient_accumulation_steps
        if getattr(loader, "accumulate", None) != steps:
            raise UsageError(
                f"train_dataset must be a Loader or a Mixture with accumulate={steps}: give it "
                "that, or set gradient_accumulation_steps=loader.accumulate"
            )
        return TrainingSteps(loader, self)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given: Any = self.eval_dataset
        loader = given if eval_dataset is None else eval_dataset
        loader = given[loader] if isinstance(loader, str) else loader
        if not isinstance(loader, Loader) or loader.tail == "drop":
            raise UsageError('eval_dataset must be a Loader, and its tail not "drop"')
        return EvaluationSteps(loader, self.args.device)

    def num_examples(self, dataloader: Any) -> int:
        """The number of samples, for the logs. Trainer would use a batch size that is not ours."""
        return len(dataloader.loader.source)

    def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Tensor:
        return self._share(model, inputs) * (0.0 if inputs["batch"].repeated else inputs["scale"])

    def prediction_step(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Any:
        with torch.no_grad(), self.compute_loss_context_manager():
            return self.compute_loss(model, inputs), None, None


class Trainer(LoaderTrainer):
    """`train_dataset` is a `Loader` or a `Mixture`, and `eval_dataset` a `Loader`.

    The loss is a transformers model's own, as a mean over all the text targets of an update.
    For another, `batch_loss(model, batch)` returns the batch's share of its update's loss: sums
    over targets, divided by `batch.update_text_targets` and `batch.update_visual_targets`. Ranks,
    accumulation and repeated batches are seen to here. In evaluation the whole epoch is one update.
    `text_only` goes to `transformers_inputs`.
    """

    def __init__(
        self,
        *args: Any,
        batch_loss: Callable[[Any, Batch], Tensor] | None = None,
        text_only: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._use_loaders(self.train_dataset, self.eval_dataset, text_only)
        self._batch_loss = batch_loss
        if batch_loss is not None:
            return
        config = getattr(self.model, "config", None)
        if not isinstance(config, transformers.PretrainedConfig) or config.is_encoder_decoder:
            raise UsageError(
                f"the model is a {type(self.model).__name__}, and the default loss is for the "
                "causal language models of transformers: pass batch_loss"
            )
        if self.args.label_smoothing_factor:
            raise UsageError("the default loss has no label smoothing: pass a batch_loss that does")

    def _share(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        if self._batch_loss is not None:
            return self._batch_loss(model, inputs["batch"])
        return self._text_share(inputs["batch"], lambda given: model(**given).loss)
