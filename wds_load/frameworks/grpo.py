"""TRL's `GRPOTrainer`, fed by loaders. Import it from `wds_load.frameworks.trl`.

Sampling, rewards, advantages and losses stay TRL's. The model is given each sample's stored prompt
and the pixels that it has in any other trainer, so no template or processor is applied again.
"""

import inspect
from collections import defaultdict
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import torch
import trl
from accelerate.utils import gather_object, send_to_device
from torch import Tensor
from transformers import GenerationConfig

from wds_load.adapters.model_checks import check_model, check_tokenizer, end_token_ids
from wds_load.adapters.transformers import transformers_inputs
from wds_load.batch.batch import collate
from wds_load.errors import StateError, UsageError
from wds_load.format.sample import Sample
from wds_load.frameworks.generation import generate
from wds_load.frameworks.grpo_steps import Completions, Generations, GenerationSteps, Rows
from wds_load.frameworks.trainer_steps import TrlBase
from wds_load.loader import BaseLoader, Loader

_POSITION_FILE = "prompts_state.pt"
# TRL accepts only a `datasets.Dataset`. Finding a chat there, it stops at the end of a turn.
_PLACEHOLDER_ROWS = {"prompt": [[{"role": "user", "content": ""}]]}


class GRPOTrainer(TrlBase, trl.GRPOTrainer):  # type: ignore[misc]
    """TRL's arguments, with a `Loader` or a `Mixture` to train on and a `Loader` to evaluate on.

    A loader gives the samples and their order, and the config the batches' sizes. Reward functions
    get `answer`, `sample_id`, `task`, `key`, `images`, `repeated` and the kept columns by name.
    """

    eval_dataset: Any
    _buffered_inputs: Any

    def __init__(self, *args: Any, text_only: bool = False, **kwargs: Any) -> None:
        if not hasattr(trl.GRPOTrainer, "_tokenize_prompts"):
            raise UsageError(f"trl {trl.__version__} cannot be given a prompt's ids: upgrade it")
        arguments = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        for name in ("rollout_func", "environment_factory"):
            if arguments.get(name) is not None:
                raise UsageError(
                    f"{name} writes prompts of its own: use trl.GRPOTrainer, with rows made of "
                    "sample.messages(prompt=True)"
                )
        placeholder = datasets.Dataset.from_dict(_PLACEHOLDER_ROWS)
        loaders = {name: arguments.get(name) for name in ("train_dataset", "eval_dataset")}
        arguments["train_dataset"] = placeholder
        arguments["eval_dataset"] = None if loaders["eval_dataset"] is None else placeholder
        super().__init__(**arguments)
        self.train_dataset = loaders["train_dataset"]
        self.eval_dataset = loaders["eval_dataset"]
        if isinstance(self.train_dataset, BaseLoader) and self.args.data_seed is not None:
            self.train_dataset.reseed(self.args.data_seed)
        self.args.ignore_data_skip = True
        # TRL would gather images only on the ranks that have some, and hang.
        self.log_multimodal = False
        self._text_only = text_only
        self._kept_columns: set[str] = set()
        # The prompts of the rows that TRL is working on.
        self._samples: list[Sample] = []

    # The loaders

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._steps = GenerationSteps(self)
        self._step = 0
        self._admit(self._steps.loader)
        return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        return self._steps if self.is_in_train else GenerationSteps(self)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        loader = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(loader, str):
            loader = self.eval_dataset[loader]
        if not isinstance(loader, Loader) or loader.tail == "drop":
            raise UsageError('eval_dataset must be a Loader, and its tail not "drop"')
        self._admit(loader)
        size = self.args.eval_batch_size * self.args.world_size
        return Generations(loader, self.args, size, self.num_generations_eval)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self.get_eval_dataloader(test_dataset)

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """The metrics of sampled completions, as in `evaluate`, and each prompt's greedy answer."""
        output = super().predict(test_dataset, *args, **kwargs)
        config = GenerationConfig(max_new_tokens=self.args.max_completion_length)
        predictions: Any = generate(self.model, test_dataset, config, text_only=self._text_only)
        return output._replace(predictions=predictions)

    def _admit(self, loader: BaseLoader[Any]) -> None:
        """Check a loader's tokenizers, and note its kept columns and its templates' end tokens."""
        for catalog in loader.catalogs:
            check_tokenizer(catalog, self.processing_class)
            self._kept_columns.update(catalog.keys.kept)
            # In place, since TRL's settings for generation hold this list.
            ends = end_token_ids(catalog.datasets)
            self.eos_token_ids.extend(end for end in ends if end not in self.eos_token_ids)

    def num_examples(self, dataloader: Any) -> int:
        return len(dataloader.loader.source)

    # Checkpoints

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        position = self._steps.save(self._buffered_inputs)
        if self.args.should_save:
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(position, folder / _POSITION_FILE)
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        path = Path(checkpoint, _POSITION_FILE)
        if not path.exists():
            raise StateError(f"the checkpoint has no {_POSITION_FILE}: another Trainer saved it")
        with torch.serialization.safe_globals([bytes]):
            self._step = self._steps.load(torch.load(path, weights_only=True))

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if isinstance(self.train_dataset, Loader):
            # Trainer's own figure starts from the epoch's beginning again after a resume.
            self.state.epoch = self.state.global_step / self._steps.epoch_updates
        super()._maybe_log_save_evaluate(*args, **kwargs)

    # Prompts and rewards

    def _prepare_inputs(self, step: Any) -> Any:
        if isinstance(step, dict):
            return send_to_device(step, self.args.device, skip_keys="samples")
        return super()._prepare_inputs(step)

    def _generate_and_score_completions(self, rows: Any) -> Completions:
        self._rows: Rows = rows
        self._samples = []
        chats = {}
        for batch in rows:
            (sample,) = batch.held_samples
            if batch not in chats:
                check_model(batch.prompts(), self.model, text_only=self._text_only)
                self._check_template_options(sample)
                chats[batch] = sample.messages(prompt=True)
            self._samples.append(sample.prompt())
        inputs = [{"prompt": chats[batch]} for batch in rows]
        completions: Completions = super()._generate_and_score_completions(inputs)
        return completions | {"samples": self._samples}

    def _check_template_options(self, sample: Sample) -> None:
        for name, value in self.chat_template_kwargs.items():
            if sample.template_options.get(name) != value:
                raise UsageError(
                    f"chat_template_kwargs has {name}={value!r}, and sample {sample.sample_id} was "
                    "not built with that: leave it out, or build with --template-option"
                )

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        """The prompts' ids, the images for TRL to process, and the other inputs of `generate`."""
        stored = [sample.input_ids.tolist() for sample in self._samples]
        has_images = any(sample.images for sample in self._samples)
        if has_images and not (self._is_vlm or self._text_only):
            # Only then does TRL keep the model from sampling an image's token.
            raise UsageError("prompts have images: give the model's processor as processing_class")
        if not (self.tools or (self.use_vllm and has_images)):
            images, by_token = self._image_inputs(self._samples)
            # TRL pads lists as it does the ids.
            return stored, None, images | {name: value.tolist() for name, value in by_token.items()}

        # vLLM and TRL's loop of tool calls make their own pixels, which must fit the stored ids.
        ids, pictures, fields = super()._tokenize_prompts(prompts)
        for sample, own, theirs in zip(self._samples, stored, ids, strict=True):
            if own != theirs:
                raise UsageError(
                    "with tools, or with vLLM and images, TRL writes each prompt anew, and that of "
                    f"sample {sample.sample_id} differs from the stored one: give the trainer the "
                    "dataset's tools, template, template options and processor options"
                )
        return ids, pictures, fields

    def _calculate_rewards(self, inputs: Any, prompts: Any, *args: Any) -> Tensor:
        """The columns are added only here, since TRL would act on one named `image` or `images`."""
        rows = []
        for batch, prompt in zip(self._rows, prompts, strict=True):
            (sample,) = batch.held_samples
            own = {
                "answer": sample.answer,
                "sample_id": sample.sample_id,
                "task": sample.task,
                "key": batch.key,
                "images": _images_in(prompt),
                "repeated": batch.repeated,
            }
            rows.append(dict.fromkeys(self._kept_columns) | own | sample.columns)
        if self.args.log_multimodal and self.log_completions:
            self._logs["images"].extend(gather_object([_images_in(prompt) for prompt in prompts]))
        rewards: Tensor = super()._calculate_rewards(rows, prompts, *args)
        # TRL gives a completion with no reward no advantage, and leaves it out of its means.
        rewards[self._are_repeated(self._rows)] = torch.nan
        return rewards

    def _are_repeated(self, rows: Rows) -> Tensor:
        """For the rows of all ranks, whether each only fills up an epoch's last batch."""
        own = torch.tensor([batch.repeated for batch in rows], device=self.args.device)
        return torch.as_tensor(self.accelerator.gather(own))

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL logs plain means over the steps, so a step's metrics count once for each prompt."""
        logged = self._metrics["eval"]
        self._metrics["eval"] = defaultdict(list)
        result = super().prediction_step(model, inputs, *args, **kwargs)
        prompts = int((~self._are_repeated(inputs)).sum()) // self.num_generations_eval
        for name, values in self._metrics["eval"].items():
            logged[name] += values * prompts
        self._metrics["eval"] = logged
        return result

    # Pixels

    def _compute_loss(self, model: Any, inputs: Completions) -> Any:
        self._samples = inputs["samples"]
        return super()._compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(
        self, model: Any, ids: Tensor, mask: Tensor, completion_width: int, **kwargs: Any
    ) -> Any:
        """TRL's passes, each over the next few rows, with those rows' images added."""
        samples = iter(self._samples)

        def with_images(**inputs: Any) -> Any:
            rows, width = inputs["input_ids"].shape
            images, by_token = self._image_inputs(list(islice(samples, rows)))
            for name, of_prompts in by_token.items():
                padding = width - completion_width - of_prompts.shape[1]
                before = of_prompts.new_zeros(rows, padding, *of_prompts.shape[2:])
                # As in `generate`, a new token is of the same kind as the prompt's last.
                after = of_prompts[:, -1:].repeat_interleave(completion_width, 1)
                images[name] = torch.cat([before, of_prompts, after], 1)
            return model(**inputs, **images)

        forward = with_images if kwargs.get("pixel_values") is None else model
        return super()._get_per_token_logps_and_entropies(
            forward, ids, mask, completion_width, **kwargs
        )

    def _image_inputs(self, samples: list[Sample]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Those prompts' image tensors, and those with a value for each token, such as its type."""
        imaged = next((sample for sample in samples if sample.images), None)
        if imaged is None or self._text_only:
            return {}, {}
        batch = collate(samples).prompts().to(self.args.device)
        batch.geometry = collate([imaged]).geometry
        images = transformers_inputs(batch)
        shape = images.pop("input_ids").shape
        del images["attention_mask"]
        by_token = {
            name: value
            for name, value in images.items()
            if torch.is_tensor(value) and not value.is_floating_point() and value.shape[:2] == shape
        }
        return {name: images[name] for name in images.keys() - by_token.keys()}, by_token


def _images_in(messages: list[dict[str, Any]]) -> list[Any]:
    contents = [message["content"] for message in messages if isinstance(message["content"], list)]
    return [part["image"] for content in contents for part in content if part["type"] == "image"]
