"""Ending the iteration that a persistent `StatefulDataLoader` worker has abandoned.

The worker replaces its *fetcher*, which holds the iterator, and saves a state at once. A loader in
a wrapper's generator has not been started again by then, and learns of the change only when its old
iterator is closed. Any stored traceback that reaches the old fetcher would put that off, and the
state would name a place in the abandoned epoch.
"""

import sys
from traceback import walk_stack
from typing import Any
from weakref import WeakSet

_SEEN: "WeakSet[Any]" = WeakSet()


def release_replaced_fetchers() -> None:
    """Call this in a worker before saving a state. The first state is saved before any step."""
    for frame, _ in walk_stack(sys._getframe()):
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if (module, function) == ("torchdata.stateful_dataloader.worker", "_make_state_dict"):
            if (current := frame.f_locals.get("fetcher")) is not None and current not in _SEEN:
                while _SEEN:
                    _SEEN.pop().dataset_iter = None
                _SEEN.add(current)
            return
