"""Running one stage of a pipeline ahead of the next, in order and in bounded memory."""

import queue
import threading
from collections.abc import Generator, Iterable
from typing import TypeVar

T = TypeVar("T")


def ahead(items: Iterable[T], depth: int) -> Generator[T, None, None]:
    """Iterate on a thread of its own, at most `depth` items ahead. Errors come in their turn.

    Closing the generator ends the thread, once the item in hand is made.
    """
    made: queue.Queue[tuple[T] | BaseException | None] = queue.Queue(depth)
    stopped = threading.Event()

    def produce() -> None:
        ending = None
        try:
            for item in items:
                made.put((item,))
                if stopped.is_set():
                    break
            if isinstance(items, Generator):
                items.close()
        except BaseException as error:
            ending = error
        made.put(ending)

    threading.Thread(target=produce, name="wds-build", daemon=True).start()
    entry: tuple[T] | BaseException | None = None
    try:
        while isinstance(entry := made.get(), tuple):
            yield entry[0]
        if entry is not None:
            raise entry
    finally:
        stopped.set()
        while isinstance(entry, tuple):
            entry = made.get()
