"""What samples and batches compute only when asked: cached fields, and a notebook's display."""

import functools
from typing import TYPE_CHECKING, Any, Self

__all__ = ["Displayed", "cached_property"]

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """`functools.cached_property` without its lock, as from Python 3.12 on.

        In 3.11 one lock serves all instances. A fork while a loader's thread holds it would leave
        the child waiting for ever.
        """

        def __set_name__(self, owner: type, name: str) -> None:
            super().__set_name__(owner, name)
            # A loader's thread may add a value while the loop copies or pickles the instance.
            if owner.__getstate__ is object.__getstate__:
                owner.__getstate__ = lambda instance: vars(instance).copy()

        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))


class _Html(str):
    def _repr_html_(self) -> str:
        return str(self)

    def __repr__(self) -> str:
        return "<cards for a notebook>"


class Displayed:
    """A base class by which a `Sample` or a `Batch` shows itself in a notebook."""

    #: The store and manifest that this was read from, for the model's settings. Not pickled.
    _dataset: Any = None

    def _read_from(self, dataset: Any) -> Self:
        self._dataset = dataset
        return self

    def _repr_html_(self) -> str:
        return str(self.cards())

    def cards(self, decoder: Any = None) -> str:
        """Its cards for a notebook, with the pictures of a decoder: see `codes_to_image`."""
        # From a higher layer, and so only on need.
        from wds_load.inspect.report.cards import notebook_html

        return _Html(notebook_html(self, self._dataset, decoder))
