"""Each kind of loader over one small dataset, for the tests that all kinds must pass."""

from dataclasses import dataclass, field
from itertools import islice

from tests.loader.looking import summary
from wds_load import Dataset, Loader, Mixture


@dataclass(frozen=True)
class Kind:
    """`weights` makes it a mixture of the tasks. Its epoch is then one epoch of each key."""

    weights: dict | None = None
    options: dict = field(default_factory=dict)

    def open(self, dataset, **options):
        options = {"batch_size": 2, "pool_bytes": 60_000, **self.options, **options}
        if self.weights is None:
            return Loader(dataset, **options)
        tasks = {name: Dataset(dataset, tasks=name) for name in self.weights}
        return Mixture(tasks, self.weights, **options)

    def once(self, dataset, **options):
        """A loader whose first loop has every sample once."""
        return self.open(dataset, **options, **({"max_epochs": 1} if self.weights else {}))


KINDS = {
    "loader": Kind(),
    "loader, global batches": Kind(options={"global_batches": 6}),
    "mixture": Kind({"Mazes": 2, "Charts": 1}),
    "mixture, global batches": Kind({"Mazes": 2, "Charts": 1}, {"global_batches": 6}),
}


def first(batches, count):
    """The summaries of that many batches, from as many loops as it takes."""
    taken = []
    while len(taken) < count:
        taken += summary(islice(batches, count - len(taken)))
    return taken
