"""How a `Sample` or a `Batch` shows itself in a notebook.

The cards are drawn by the inspector, which the lower layers may not import. So the package's
`__init__` hands the drawing function down.
"""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

T = TypeVar("T", bound="Displayed")


class Displayed:
    draw_html: ClassVar[Callable[[Any, Any], str]]
    #: The store and manifest that this was read from, for the model's settings. Not pickled.
    _dataset: Any = None

    def _read_from(self: T, dataset: Any) -> T:
        self._dataset = dataset
        return self

    def _repr_html_(self) -> str:
        return Displayed.draw_html(self, self._dataset)
