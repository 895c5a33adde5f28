"""What the layout takes: turns of texts, thoughts and sized images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from wds_load.format.sample import Grid

Media = TypeVar("Media", covariant=True)


@dataclass(frozen=True)
class Thought:
    """Reasoning in an assistant's turn, laid out between `<think>` and `</think>`."""

    text: str


@dataclass(frozen=True)
class Markup:
    """Text of the template and not of the data: a token that it spells is that token."""

    text: str


@dataclass(frozen=True)
class Slot:
    """An image whose size is settled. `scaffold=False` leaves out a generated image's marker."""

    grid: Grid
    frame: bool = False
    scaffold: bool = True


@dataclass(frozen=True)
class Turn(Generic[Media]):
    """What `system`, `user` or `assistant` says. An assistant's turn has loss unless told not."""

    role: str
    parts: Sequence[str | Thought | Media]
    loss: bool = True

    @property
    def trained(self) -> bool:
        return self.role == "assistant" and self.loss


SizedTurn = Turn[Slot | Markup]
