"""A rotating choice among a sample's transitions, so that every one has its turn."""

import hashlib
from collections.abc import Mapping, Sequence

from wds_load.errors import UsageError
from wds_load.format.spans import Transition


def select_events(
    events: Sequence[Transition], seed: int, update: int, limits: Mapping[str, int | None]
) -> list[Transition]:
    """At most `limits[direction]` of one sample's events in each direction, in index order."""
    chosen = []
    for direction, limit in limits.items():
        if limit is not None and limit < 0:
            raise UsageError(f"max_{direction} is {limit}: it cannot be negative")
        candidates = [event for event in events if event.direction == direction]
        if limit is not None and limit < len(candidates):
            key = f"{seed}\0{candidates[0].sample_id}\0{direction}"
            first = (
                int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "big") + update * limit
            )
            candidates = [candidates[(first + i) % len(candidates)] for i in range(limit)]
        chosen += candidates
    return sorted(chosen, key=lambda event: event.index)
