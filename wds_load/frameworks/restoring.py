"""How a framework that resumes by itself hands a saved state to a loader or a mixture."""

from collections.abc import Callable
from typing import Any

from wds_load.errors import UsageError
from wds_load.loader import Loader


def restorer(loader: Any, reweight: bool) -> Callable[[Any], None]:
    if reweight and isinstance(loader, Loader):
        raise UsageError("reweight is for a Mixture, and a Loader has no weights: leave it out")
    return lambda state: loader.load_state_dict(state, **{"reweight": True} if reweight else {})
