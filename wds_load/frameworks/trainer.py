"""transformers' `Trainer`, fed by loaders.

The stock one would split the batches again, replay an epoch to resume, and average losses over
batches of unequal sizes. Here each subclass computes a batch's *share* of its update's loss, and
`LoaderTrainer` scales that so that the shares add up: see `docs/reference/trainers.md`.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import transformers
from accelerate.utils import gather_object
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers.trainer_utils import denumpify_detensorize

from wds_load.adapters.model_checks import check_model, check_tokenizer, stop_where_answers_end
from wds_load.adapters.transformers import transformers_inputs
from wds_load.batch.batch import Batch
from wds_load.batch.transfer import BuiltFor, upload
from wds_load.errors import UsageError
from wds_load.format.sample import IGNORE_INDEX
from wds_load.frameworks.distributed import sum_over_ranks
from wds_load.frameworks.generation import (
    Prediction,
    generate,
    random_state_kept,
)
from wds_load.frameworks.trainer_steps import (
    EvaluationSteps,
    EvaluationTotals,
    LoaderState,
    TrainingSteps,
)
from wds_load.loader import BaseLoader, Loader

# The logits of only so many targets are copied at a time.
_CHUNK_TARGETS = 256


class LoaderTrainer(transformers.Trainer):
    """The base of `Trainer` and the TRL trainers. Each calls `_use_loaders`, and has `_share`."""

    def _use_loaders(
        self,
        train: Any,
        evaluation: Any,
        text_only: bool,
        generation_config: transformers.GenerationConfig | None = None,
    ) -> None:
        """Finish `__init__`, with these loaders as the datasets."""
        if self.compute_loss_func:
            raise UsageError(
                "compute_loss_func would never be called: leave it out, and give a loss of your "
                "own to wds_load.frameworks.trainer.Trainer as batch_loss"
            )
        if self.preprocess_logits_for_metrics or self.args.batch_eval_metrics:
            raise UsageError(
                "compute_metrics is given one list of generated answers, and no logits: leave out "
                "preprocess_logits_for_metrics and batch_eval_metrics"
            )
        if self.compute_metrics and not hasattr(self.model, "generate"):
            raise UsageError(
                f"compute_metrics scores generated answers, and a {type(self.model).__name__} has "
                "no `generate`: give a transformers model, or leave it out"
            )
        if self.args.n_gpu > 1:
            raise UsageError("a batch cannot be split among GPUs: start one process a GPU")
        if isinstance(train, Loader):
            check_tokenizer(train.source.catalog, self.processing_class)
        if isinstance(train, BaseLoader):
            for catalog in train.catalogs:
                stop_where_answers_end(self.model, catalog.datasets)
            if self.args.data_seed is not None:
                train.reseed(self.args.data_seed)
        self.train_dataset = train
        self.eval_dataset = evaluation
        self.args.ignore_data_skip = True
        self._text_only = text_only
        self._generation_config = generation_config
        self._training_losses = TaskLosses()
        self._evaluation_losses = TaskLosses()
        self._checked_tokenizers: list[BuiltFor | None] = []
        # On this rank, since `train` was called.
        self._samples_trained = 0
        self._loader_state = LoaderState(train)
        self.add_callback(self._loader_state)

    def _share(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """The part of its update's loss that is due to `inputs["batch"]`."""
        raise NotImplementedError

    def _has_loss_for(self, totals: EvaluationTotals) -> bool:
        """Whether `_share` takes these samples. Any trainer can generate after their prompts."""
        return not totals.pairs

    def _model_inputs(self, batch: Batch) -> dict[str, Any]:
        """Inputs for which the model's loss is the mean over this batch alone."""
        return transformers_inputs(
            batch, text_only=self._text_only, model=self.model, own_mean=True
        )

    def _text_share(
        self, model: Any, batch: Batch, mean_loss: Callable[[Any, dict[str, Any]], Tensor]
    ) -> Tensor:
        """`mean_loss(model, inputs)`, weighted by the batch's part of its update's targets.

        Weighting a mean serves the models that ignore `num_items_in_batch`, and keeps an auxiliary
        loss, such as a router's, from growing with the accumulation.
        """
        if batch.rejected is not None:
            raise UsageError(
                f"sample {batch.sample_ids[0]} is a preference pair, and this loss is for single "
                "sequences: use wds_load.frameworks.trl.DPOTrainer"
            )
        if model.training and all(sample.kind == "prompt" for sample in batch.held_samples):
            raise UsageError(
                f"sample {batch.sample_ids[0]} is only a prompt, and has no loss: build without "
                "--prompts-only, or use wds_load.frameworks.trl.GRPOTrainer"
            )
        losses = self._training_losses if model.training else self._evaluation_losses

        def forward(**inputs: Any) -> Any:
            outputs = model(**inputs)
            # For label smoothing, TRL first runs the model without labels.
            if "labels" in inputs:
                losses.add(batch, outputs, width=inputs["labels"].shape[1])
            return outputs

        model_inputs = self._model_inputs(batch)
        targets: Tensor = (model_inputs["labels"][:, 1:] != IGNORE_INDEX).sum()
        # The mean over no targets is NaN.
        mean = mean_loss(forward, model_inputs).where(targets > 0, 0)
        return batch.loss(mean.float() * targets)

    def get_train_dataloader(self) -> Any:
        loader: Any = self.train_dataset
        steps = self.args.gradient_accumulation_steps
        if getattr(loader, "accumulate", None) != steps:
            raise UsageError(
                f"train_dataset must be a Loader or a Mixture with accumulate={steps}: give it "
                "that, or set gradient_accumulation_steps=loader.accumulate"
            )
        self._check_ranks(loader, "train_dataset")
        return TrainingSteps(loader, self, self._loader_state)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        default: Any = self.eval_dataset
        loader = default if eval_dataset is None else eval_dataset
        if isinstance(loader, str):
            loader = default[loader]
        if not isinstance(loader, BaseLoader) or getattr(loader, "tail", None) == "drop":
            raise UsageError('eval_dataset must be a Loader whose tail is not "drop", or a Mixture')
        # Every process may evaluate the whole split: that is slow, and right.
        if loader.world_size > 1:
            self._check_ranks(loader, "eval_dataset")
        return EvaluationSteps(loader, self.args.device)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self.get_eval_dataloader(test_dataset)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Trainer's pass for the loss, and then generation for `compute_metrics` or `predict`."""
        wants_metrics = self.compute_metrics is not None and not self.args.prediction_loss_only
        generates = wants_metrics or description == "Prediction"
        if generates:
            # Prompts alone have no loss.
            totals = dataloader.totals
            has_targets = totals.text_targets or totals.visual_targets
            dataloader.is_skipped = not (has_targets and self._has_loss_for(totals))
        self._evaluation_losses = TaskLosses()
        with random_state_kept(self.args.device):
            output = super().evaluation_loop(
                dataloader, description, True, ignore_keys, metric_key_prefix
            )
            metrics = dict(output.metrics or {})
            metrics |= self._evaluation_losses.means(f"{metric_key_prefix}_loss")
            predictions: Any = self._generate(dataloader.loader) if generates else None
            if generates and self.compute_metrics is not None:
                for name, value in denumpify_detensorize(self.compute_metrics(predictions)).items():
                    own_name = name.removeprefix(f"{metric_key_prefix}_")
                    metrics[f"{metric_key_prefix}_{own_name}"] = value
        return output._replace(predictions=predictions, metrics=metrics)

    def _generate(self, loader: BaseLoader[Any]) -> list[Prediction]:
        for source in loader.evaluation_sources().values():
            check_tokenizer(source.selection.catalog, self.processing_class)
        with self.accelerator.autocast():
            return generate(self.model, loader, self._generation_config, text_only=self._text_only)

    def _check_ranks(self, loader: Any, name: str) -> None:
        """Refuse a loader that is split otherwise than among Trainer's copies of the model."""
        parallelism = getattr(self.accelerator, "parallelism_config", None)
        if parallelism is not None and parallelism.non_data_parallel_size > parallelism.tp_size:
            raise UsageError(
                "context and sequence parallelism are not supported, since Trainer cannot cut a "
                "Batch along its sequences: set cp_size and sp_size to 1"
            )
        # A model's tensor-parallel shards are consecutive processes.
        shards = self.get_tp_size()
        rank = self.args.process_index // shards
        world_size = self.args.world_size // shards
        if (loader.rank, loader.world_size) != (rank, world_size):
            raise UsageError(
                f"{name} loads as rank {loader.rank} of {loader.world_size}, and this process is "
                f"Trainer's data-parallel rank {rank} of {world_size} (tensor-parallel size "
                f"{shards}): give the loader mesh=, or rank={rank} and world_size={world_size}"
            )

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._samples_trained = 0
        self._training_losses = TaskLosses()
        return super().train(*args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not inputs["batch"].repeated:
            self._samples_trained += len(inputs["batch"])
        return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Any:
        with torch.no_grad(), self.compute_loss_context_manager():
            return self.compute_loss(model, inputs), None, None

    def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Tensor:
        batch = inputs["batch"]
        if batch.built_for not in self._checked_tokenizers:
            check_tokenizer(batch, self.processing_class)
            self._checked_tokenizers.append(batch.built_for)
        return self._share(model, inputs) * (0.0 if batch.repeated else inputs["scale"])

    def num_examples(self, dataloader: Any) -> int:
        """The number of samples, for the logs. Trainer would use a batch size that is not ours."""
        if isinstance(dataloader, EvaluationSteps):
            return dataloader.totals.samples
        return len(dataloader.loader.source)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # These two mark Trainer's own log of the steps since the last, which every rank makes.
        if "loss" in logs and "learning_rate" in logs:
            logs |= self._training_losses.means("loss")
            self._training_losses = TaskLosses()
        # Every rank logs this once, at the end. Trainer has estimated it from its own batch size.
        if "train_samples_per_second" in logs:
            loader: Any = self.train_dataset
            own_count = [self._samples_trained]
            (samples,) = sum_over_ranks(own_count, loader.world_size, self.args.device)
            logs["train_samples_per_second"] = round(samples / logs["train_runtime"], 3)
        super().log(logs, *args, **kwargs)


class Trainer(LoaderTrainer):
    """`train_dataset` and `eval_dataset` are each a `Loader` or a `Mixture`.

    The loss is a transformers model's own, as a mean over all the text targets of an update.
    For another, give `batch_loss(model, batch)`, which returns `batch.loss(text, visual)` or the
    batch's share. The two are equal here: `batch.loss_scale` is 1, since the trainer scales for
    ranks and accumulation itself. In evaluation the whole epoch is one update.
    `text_only` goes to `transformers_inputs`. `compute_metrics` is given the list that `generate`
    makes under `generation_config`.
    """

    def __init__(
        self,
        *args: Any,
        batch_loss: Callable[[Any, Batch], Tensor] | None = None,
        text_only: bool = False,
        generation_config: transformers.GenerationConfig | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._use_loaders(self.train_dataset, self.eval_dataset, text_only, generation_config)
        self._batch_loss = batch_loss
        if batch_loss is None:
            self._check_default_loss_applies()

    def _check_default_loss_applies(self) -> None:
        config = getattr(self.model, "config", None)
        if not isinstance(config, transformers.PretrainedConfig) or config.is_encoder_decoder:
            raise UsageError(
                f"the model is a {type(self.model).__name__}, and the default loss is for the "
                "causal language models of transformers: pass batch_loss"
            )
        if self.args.label_smoothing_factor:
            raise UsageError("the default loss has no label smoothing: pass a batch_loss that does")

    def _has_loss_for(self, totals: EvaluationTotals) -> bool:
        return self._batch_loss is not None or not totals.pairs

    def _share(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        batch = inputs["batch"]
        if self._batch_loss is None:
            return self._text_share(model, batch, lambda forward, given: forward(**given).loss)
        # What `batch_loss` does with images is its own affair, so only the text is checked.
        check_model(batch, self.model, text_only=True)
        return self._batch_loss(model, batch)


class TaskLosses:
    """Each task's and each key's cross-entropy since the last log, summed on the device."""

    def __init__(self) -> None:
        self._targets: Counter[str] = Counter()
        #: For each task of each batch: the names that it counts towards, and its summed loss.
        self._names: list[list[str]] = []
        self._sums: list[Tensor] = []

    @torch.no_grad()
    def add(self, batch: Batch, outputs: Any, width: int) -> None:
        """Count a batch, from a model's `outputs` for inputs of that width."""
        # The targets are found in the labels' copy on the host, so nothing waits for the device.
        labels = batch.within_samples(batch._nearest_labels()).cpu()
        rows, columns = (labels[:, 1:] != IGNORE_INDEX).nonzero(as_tuple=True)
        if batch.repeated or not len(rows):
            return
        losses = _target_losses(outputs, width, rows, columns, labels[rows, columns + 1])
        if losses is None:
            return

        length = labels.shape[1]
        starts = torch.tensor([row * length + column for row, column in batch.places])
        samples = torch.searchsorted(starts, rows * length + columns, right=True) - 1
        numbers = {task: number for number, task in enumerate(dict.fromkeys(batch.tasks))}
        tasks = torch.tensor([numbers[task] for task in batch.tasks])[samples]
        sums = losses.new_zeros(len(numbers)).index_add_(0, upload(tasks, losses.device), losses)
        self._sums.append(sums)

        of_key = [] if batch.key is None else [f"key/{batch.key}"]
        counts = tasks.bincount(minlength=len(numbers)).tolist()
        for task, count in zip(numbers, counts, strict=True):
            names = [f"task/{task}", *of_key]
            self._names.append(names)
            self._targets.update(dict.fromkeys(names, count))

    def means(self, prefix: str) -> dict[str, float]:
        """By `{prefix}/task/NAME` and `{prefix}/key/KEY`, over all ranks: every rank calls it."""
        own_sums: Counter[str] = Counter()
        values = torch.cat(self._sums).tolist() if self._sums else []
        for names, value in zip(self._names, values, strict=True):
            own_sums.update(dict.fromkeys(names, value))
        sums: Counter[str] = Counter()
        targets: Counter[str] = Counter()
        # Processes that have the same batches, as under tensor parallelism, change no mean.
        for their_sums, their_targets in gather_object([(own_sums, self._targets)]):
            sums.update(their_sums)
            targets.update(their_targets)
        return {f"{prefix}/{name}": sums[name] / targets[name] for name in sorted(+targets)}


def _target_losses(
    outputs: Any, width: int, rows: Tensor, columns: Tensor, labels: Tensor
) -> Tensor | None:
    """float32 `[targets]`: the loss on each label, which is predicted at its row and column.

    Columns count from the end, since prompt tuning puts tokens of its own before the inputs.
    """
    # TRL's fused head gives `[rows, width - 1]` of these, and never makes the logits.
    log_probs = getattr(outputs, "log_probs", None)
    if log_probs is not None:
        rows, columns = upload(torch.stack([rows, columns - width + 1]), log_probs.device)
        return -log_probs[rows, columns].float()  # type: ignore[no-any-return]
    logits = getattr(outputs, "logits", None)
    # Liger's kernels give the mean alone.
    if logits is None:
        return None
    targets = upload(torch.stack([rows, columns - width, labels]), logits.device)
    chunks = [
        cross_entropy(logits[rows, columns].float(), labels, reduction="none")
        for rows, columns, labels in targets.split(_CHUNK_TARGETS, dim=1)
    ]
    return torch.cat(chunks)
