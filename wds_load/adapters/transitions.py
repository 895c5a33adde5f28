"""Information gain: how much more likely a transition's target is when its source can be seen.

Log-probabilities are `[rows, length]` and not shifted: each place has that of the token or the
code that stands there. So a target is a span of columns, whichever its modality.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from wds_load.batch.batch import Batch
from wds_load.errors import UsageError
from wds_load.format.spans import Transition

#: A flat list, or a list for each sample, as `batch.transitions` and `selected_events` give.
Events = Iterable[Transition | Iterable[Transition]]


@dataclass(frozen=True)
class InformationGain:
    """Each event's target scored with its source and without. Tensors are float32 `[events]`."""

    events: list[Transition]
    #: Log-probabilities, summed over the target.
    with_source: Tensor
    without_source: Tensor
    #: Each target's length, in tokens or positions.
    steps: Tensor

    @property
    def gain(self) -> Tensor:
        return self.with_source - self.without_source


def information_gain(
    batch: Batch,
    events: Events,
    log_probs: Callable[[Batch, Tensor], Tensor],
    *,
    dtype: torch.dtype = torch.float32,
    passes: int | None = None,
) -> InformationGain:
    """Score each event's target with its source and without. Gradients flow through both.

    `log_probs(batch, mask)` is called with the causal mask, and then once for each blinded pass.
    A pass blinds one event of each sample, since one event's source is in the next one's context.
    If it calls a DDP or FSDP model, all ranks make as many passes as the one that needs most,
    which takes one collective call. `passes` fixes their number instead.
    A repeated batch gives no events, so that it adds nothing to a loss.
    """
    chosen = _flat_events(batch, events)
    # Pass n blinds each sample's n-th event.
    seen: Counter[int | None] = Counter()
    pass_of_event = []
    for event in chosen:
        pass_of_event.append(seen[event.sample_index])
        seen[event.sample_index] += 1
    needed = max(seen.values(), default=0)
    if passes is not None and passes < needed:
        raise UsageError(
            f"passes is {passes}, and a sample has {needed} events, each of which needs its own: "
            "raise it, or choose fewer with batch.selected_events"
        )
    if batch.repeated:
        chosen = []

    with _distributed_modules_called() as distributed:
        with_source = sum_targets(batch, chosen, log_probs(batch, causal_mask(batch, dtype)))
    if passes is None:
        passes = 0 if batch.repeated else needed
        if distributed:
            most_passes = torch.tensor(passes, device=with_source.device)
            dist.all_reduce(most_passes, dist.ReduceOp.MAX)
            passes = int(most_passes)

    without_source = torch.zeros_like(with_source)
    for number in range(passes):
        indices = [index for index in range(len(chosen)) if pass_of_event[index] == number]
        blinded = [chosen[index] for index in indices]
        sums = sum_targets(batch, blinded, log_probs(batch, blinded_mask(batch, blinded, dtype)))
        # A pass with no event stays in the graph too: under FSDP its backward is a collective.
        without_source[torch.tensor(indices, dtype=torch.int64)] = sums
    steps = with_source.new_tensor([event.target_steps for event in chosen])
    return InformationGain(chosen, with_source, without_source, steps)


@contextmanager
def _distributed_modules_called() -> Iterator[list[nn.Module]]:
    """A list that gets the first module called within this whose calls involve other ranks.

    A process group alone does not tell: one rank may score a batch with a bare model, for a log.
    """
    called: list[nn.Module] = []
    if not dist.is_available() or not dist.is_initialized():
        yield called
        return
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    kinds: tuple[type, ...] = (FSDPModule, FullyShardedDataParallel)
    if torch.is_grad_enabled():
        kinds += (DistributedDataParallel,)

    def watch(module: nn.Module, _: object) -> None:
        if any(isinstance(part, kinds) for part in module.modules()):
            called.append(module)
            hook.remove()

    with register_module_forward_pre_hook(watch) as hook:
        yield called


def causal_mask(batch: Batch, dtype: torch.dtype = torch.float32) -> Tensor:
    """`[rows, 1, length, length]`: a token sees its own sample up to itself, and padding itself.

    It is added to the attention scores or, with `torch.bool`, true where attention is allowed.
    """
    return blinded_mask(batch, (), dtype)


def blinded_mask(batch: Batch, events: Events, dtype: torch.dtype = torch.float32) -> Tensor:
    """The causal mask, in which no token sees those events' sources but each source token itself.

    Hiding a source from its target alone would let it through by the markers between the two.
    """
    columns = torch.arange(batch.input_ids.shape[1], device=batch.device)
    first_visible = columns.repeat(len(batch.input_ids), 1)
    for sample, (row, column) in zip(batch.held_samples, batch.held_places, strict=True):
        first_visible[row, column : column + len(sample)] = column
    allowed = columns >= first_visible[..., None]
    for event in _flat_events(batch, events):
        for span in event.source_sequence_spans:
            allowed[event.row, :, span.start : span.end] = False
    allowed.tril_().diagonal(dim1=1, dim2=2).fill_(True)
    allowed = allowed[:, None]
    return allowed if dtype == torch.bool else additive_mask(allowed, dtype)


def sum_targets(batch: Batch, events: Events, log_probs: Tensor) -> Tensor:
    """float32 `[events]`: the sum of `log_probs` over each event's target, of text or of codes."""
    if log_probs.shape != batch.input_ids.shape:
        raise UsageError(
            f"the log-probabilities are {list(log_probs.shape)}, and must be "
            f"{list(batch.input_ids.shape)} like input_ids: each place has that of the token or "
            "code that stands there, as predicted from the place before"
        )
    chosen = _flat_events(batch, events)
    targets = torch.zeros(len(chosen), log_probs.shape[1], dtype=torch.bool)
    for target, event in zip(targets, chosen, strict=True):
        for span in event.target_sequence_spans:
            target[span.start : span.end] = True
    rows = torch.tensor([event.row for event in chosen], dtype=torch.int64)
    return log_probs[rows].float().where(targets.to(log_probs.device), 0).sum(-1)


def additive_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """A bool mask as numbers to add to attention scores. Eager attention misreads a bool one."""
    if not dtype.is_floating_point:
        raise UsageError(f"a mask cannot be {dtype}: choose the model's dtype, or torch.bool")
    return torch.full_like(allowed, torch.finfo(dtype).min, dtype=dtype).masked_fill_(allowed, 0)


def _flat_events(batch: Batch, events: Events) -> list[Transition]:
    """The events as one list. Those of another batch are refused."""
    flat: list[Transition] = []
    for item in events:
        flat += [item] if isinstance(item, Transition) else item
    for event in flat:
        if not _belongs_to(batch, event):
            raise UsageError(
                f"transition {event.index} of sample {event.sample_id} is not of this batch: take "
                "events from its own transitions or selected_events"
            )
    return flat


def _belongs_to(batch: Batch, event: Transition) -> bool:
    """Whether an event is of this batch. Its spans may be the user's own, within its sample."""
    if event.sample_index is None or event.sample_index >= len(batch):
        return False
    sample = batch.held_samples[event.sample_index]
    row, column = batch.held_places[event.sample_index]
    if event.sample_id != sample.sample_id or event.row != row:
        return False
    spans = (*event.source_sequence_spans, *event.target_sequence_spans)
    return all(column <= span.start <= span.end <= column + len(sample) for span in spans)
