"""Evaluation by generation: a transformers model answers each of a loader's prompts once.

A loader's own batches are sized by whole samples, so they are not used. Each rank reads every n-th
sample, a buffer at a time, and batches the buffer's prompts by their length. The results are then
gathered, and put back in the dataset's order.
"""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer
from torch.distributed.fsdp import register_fsdp_forward_method

from wds_load.adapters.model_checks import config_of, context_length, end_token_ids, is_sharded
from wds_load.adapters.transformers import transformers_inputs
from wds_load.batch.batch import collate
from wds_load.errors import DatasetError, UsageError
from wds_load.format.sample import Sample
from wds_load.frameworks.distributed import gather_from_ranks
from wds_load.index.catalog import Catalog
from wds_load.layout.settings import THINK_END, LayoutSettings
from wds_load.loader import BaseLoader
from wds_load.reading.samples import read_records
from wds_load.sampling.batching import greedy_sizes
from wds_load.sampling.source import Source

_BUFFER_BYTES = 128 << 20
# A model may say much more than a one-word answer before it has learnt not to.
_FEWEST_NEW_TOKENS = 256
# A checkpoint's own settings are for chatting, and often sample or penalise repeats.
_GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "use_cache": True}


@dataclass(frozen=True, slots=True)
class Prediction:
    """What a model generated after one sample's prompt."""

    sample_id: str
    task: str
    #: The key of a mixture that the sample is of. `None` for a `Loader`.
    key: str | None
    columns: Mapping[str, Any]
    #: The sample's own `answer`, without outer white space, as `text` is.
    answer: str
    #: The model's: `output` without its thoughts, the build's answer wrapper and outer white space.
    text: str
    #: All that it generated before its end token.
    output: str
    #: Whether it wrote an end token before it ran out of tokens.
    finished: bool


class _Example(NamedTuple):
    #: Its partition and its number there, which sort in the dataset's order.
    place: tuple[int, int]
    sample: Sample


def generate(
    model: Any,
    loader: BaseLoader[Any],
    generation_config: transformers.GenerationConfig | None = None,
    *,
    text_only: bool = False,
) -> list[Prediction]:
    """A prediction for each prompt of a `Loader`, or of a `Mixture`'s held-out samples, in order.

    Call it on every rank, and each gets the whole list. `model` may be wrapped or sharded. What
    `generation_config` leaves unset is greedy, with room for twice the longest answer. The loader's
    position, the model's mode and the random state stay as they were.
    """
    if not isinstance(loader, BaseLoader):
        raise UsageError(f"loader is a {type(loader).__name__}: give a Loader or a Mixture")
    sources = loader.evaluation_sources()
    has_images = any(source.has_images for source in sources.values())
    predictions = []
    with _generating(model) as generator:
        for key, source in sources.items():
            run = _Run(generator, loader, key, source, text_only, has_images)
            predictions += run.predictions(generation_config)
    if not predictions:
        raise DatasetError(
            "none of these samples has a prompt, as plain texts have none: evaluate them by their "
            "loss, without compute_metrics"
        )
    return predictions


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    """What is drawn within it, by Python, numpy or torch, changes no draw after it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _generating(model: Any) -> Iterator[Any]:
    """The model within any DDP wrapper, in evaluation mode. Afterwards all is as it was."""
    while not hasattr(model, "generate"):
        if not hasattr(model, "module"):
            raise UsageError(f"a {type(model).__name__} cannot generate: give a transformers model")
        model = model.module
    modes = {module: module.training for module in model.modules()}
    was_patched = "generate" in vars(model)
    if not was_patched:
        # FSDP2 gathers the root's weights only for `forward`, which `generate` may go round.
        register_fsdp_forward_method(model, "generate")
    try:
        with random_state_kept(model.device), torch.no_grad():
            yield model.eval()
    finally:
        for module, training in modes.items():
            module.training = training
        if not was_patched:
            vars(model).pop("generate", None)


@dataclass
class _Run:
    """Generation for one source: a loader's samples, or one key's of a mixture."""

    model: Any
    loader: BaseLoader[Any]
    key: str | None
    source: Source
    text_only: bool
    #: Whether any source of the loader has images.
    has_images: bool

    def predictions(self, config: transformers.GenerationConfig | None) -> list[Prediction]:
        settings = self._settings(config)
        batches = self._batches(settings["max_new_tokens"])
        if settings["synced_gpus"]:
            batches = self._in_step(batches)
        own = {}
        for examples in batches:
            outputs = self._generate(examples, settings)
            for (place, sample), ids in zip(examples, outputs, strict=False):
                own[place] = self._prediction(sample, ids, settings["eos_token_id"])
        # Under tensor parallelism, several processes have each place.
        gathered = gather_from_ranks(own, self.loader.world_size)
        by_place = dict(chain.from_iterable(part.items() for part in gathered))
        return [by_place[place] for place in sorted(by_place)]

    @property
    def _catalog(self) -> Catalog:
        return self.source.selection.catalog

    @property
    def _context(self) -> float:
        return max(context_length(config_of(self.model)), self.loader._max_sequence_tokens or 0)

    def _settings(self, config: transformers.GenerationConfig | None) -> dict[str, Any]:
        """`generate`'s keywords, which unlike a config override the model's in every version."""
        names = config.to_diff_dict().keys() - {"transformers_version"} if config else ()
        settings = _GREEDY | {name: getattr(config, name) for name in names if name[0] != "_"}
        if settings.get("num_return_sequences", 1) != 1:
            raise UsageError("each sample gets one prediction: leave out num_return_sequences")
        if "max_new_tokens" not in settings:
            if "max_length" in settings:
                raise UsageError("max_length counts a batch's padding: give max_new_tokens instead")
            settings["max_new_tokens"] = max(_FEWEST_NEW_TOKENS, 2 * self._longest_answer())
        if settings.get("stop_strings"):
            backend = Tokenizer.from_str(self._catalog.vocabulary.definition)
            settings["tokenizer"] = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
        ends = (
            end_token_ids(self._catalog.datasets)
            + np.ravel(settings.get("eos_token_id", [])).tolist()
        )
        return settings | {
            "eos_token_id": ends,
            # So a row that a stop string has ended is cut like any other.
            "pad_token_id": ends[0],
            "return_dict_in_generate": False,
            "synced_gpus": is_sharded(self.model),
        }

    def _longest_answer(self) -> int:
        """In tokens, over all ranks. A prompt-only sample has its answer as text alone."""
        longest = 0
        for _, sample in self._examples(self.loader.rank, self.loader.world_size):
            targets = sum(span.length for span in sample.loss_spans)
            longest = max(longest, targets or len(self._catalog.vocabulary.encode(sample.answer)))
        return max(gather_from_ranks(longest, self.loader.world_size))

    def _examples(self, rank: int, world_size: int) -> Iterator[_Example]:
        """That rank's examples in the dataset's order, less those that have no prompt."""
        source = self.source
        for partition in source.all_partitions():
            numbers = range(rank, len(partition.rows), world_size)
            rows = partition.rows[rank::world_size]
            records = read_records(partition.catalog, rows, source.damage)
            for number, sample in zip(numbers, records, strict=True):
                if isinstance(sample, str):
                    continue
                if source.view and partition.examples:
                    (sample,) = source.view.make(partition, [(sample, number)], 0, number)
                if sample.kind not in ("text", "document") and len(sample.prompt()):
                    sample._read_from(partition.catalog.datasets[0])
                    yield _Example((partition.number, number), sample)

    def _buffers(self) -> Iterator[list[_Example]]:
        buffer = []
        held = 0
        for example in self._examples(self.loader.rank, self.loader.world_size):
            buffer.append(example)
            held += example.sample.stored_ids.nbytes + len(example.sample.record["codes"])
            held += sum(map(len, example.sample.image_bytes))
            if held >= _BUFFER_BYTES:
                yield buffer
                buffer = []
                held = 0
        if buffer:
            yield buffer

    def _batches(self, new_tokens: int) -> Iterator[list[_Example]]:
        """Prompts of like lengths, which with their new tokens fit the loader's limits."""
        limits = replace(self.source.settings.limits, pack=False)
        for buffer in self._buffers():
            lengths = np.array([len(sample.prompt()) + new_tokens for _, sample in buffer])
            # The longest go first, so that a lack of memory shows at once.
            order = np.argsort(-lengths, kind="stable")
            # A prompt that leaves less room in the context must not shorten other rows' answers.
            alone = int((lengths > self._context).sum())
            sizes = [1] * alone
            if alone < len(buffer):
                sizes += greedy_sizes(lengths[order[alone:]], limits, sides=1).tolist()
            for start, end in pairwise(accumulate(sizes, initial=0)):
                yield [buffer[number] for number in order[start:end]]

    def _in_step(self, batches: Iterator[list[_Example]]) -> Iterator[list[_Example]]:
        """Those batches, and then empty ones until every rank has run out."""
        while True:
            examples = next(batches, [])
            if not any(gather_from_ranks(bool(examples), self.loader.world_size)):
                return
            yield examples

    def _generate(self, examples: list[_Example], settings: dict[str, Any]) -> list[list[int]]:
        """Each prompt's new ids. With none, a stand-in runs, since ranks wait for its weights."""
        examples = examples or [next(self._examples(rank=0, world_size=1))]
        batch = collate(sample for _, sample in examples)
        batch.run_has_images = self.has_images
        batch.max_sequence_tokens = self.loader._max_sequence_tokens
        prompts = batch.prompts().to(self.model.device)
        inputs = transformers_inputs(prompts, text_only=self.text_only, model=self.model)
        room = max(1, self._context - prompts.input_ids.shape[1])
        new_tokens = min(settings["max_new_tokens"], room)
        ids = self.model.generate(**inputs, **settings | {"max_new_tokens": new_tokens})
        return list(ids[:, inputs["input_ids"].shape[1] :].tolist())

    def _prediction(self, sample: Sample, ids: list[int], ends: list[int]) -> Prediction:
        said = list(takewhile(lambda token: token not in ends, ids))
        output = self._catalog.vocabulary.decode(said)
        layout = LayoutSettings.of(self._catalog.manifest)
        opening, _, closing = layout.answer_wrapper.partition("{answer}")
        text = output.rpartition(THINK_END)[2].removeprefix(layout.separator).strip()
        return Prediction(
            sample_id=sample.sample_id,
            task=sample.task,
            key=self.key,
            columns=sample.columns,
            answer=sample.answer.strip(),
            text=text.removeprefix(opening.strip()).removesuffix(closing.strip()).strip(),
            output=output,
            finished=len(said) < len(ids),
        )
