"""A `Sample` or a `Batch` in a notebook: the report's cards, in a frame of their own.

The frame keeps our style and the notebook's apart.
"""

import html
from typing import Any

from wds_load.format.manifest import FileRef, Manifest
from wds_load.format.sample import Sample
from wds_load.index.dataset_files import read_vocabulary
from wds_load.inspect.report.cards import cards_of
from wds_load.inspect.report.document import render
from wds_load.layout.vocabulary import Vocabulary
from wds_load.storage import Store
from wds_load.terminal import counted

MAX_CARDS = 16
# Outputs are saved in the notebook's file.
MAX_BYTES = 2_000_000

_STYLES = ("base.css", "card.css", "notebook.css")
_SCRIPTS = ("base.js", "card.js", "notebook.js")
# A large tokenizer takes a second to read, and a cell is run again and again.
_vocabularies: dict[FileRef, Vocabulary] = {}


def notebook_html(shown: Any, dataset: tuple[Store, Manifest] | None) -> str:
    """`shown` is a sample or a batch, and `dataset` the one that it was read from, if known."""
    samples = [shown] if isinstance(shown, Sample) else shown.samples
    first = samples[:MAX_CARDS]
    manifest, vocabulary = (dataset[1], _vocabulary(*dataset)) if dataset else (None, None)
    cards = list(cards_of(first, len(first), MAX_BYTES, manifest, vocabulary))
    about = repr(shown)
    if len(cards) < len(samples):
        about += f". Not shown here: {counted(len(samples) - len(cards), 'more sample')}"
    if dataset is None:
        about += ". With no tokenizer at hand, the text is the source row's and the rest is ids"
    page = render("Samples", "notebook.html", _STYLES, _SCRIPTS, {"gallery": cards})
    frame = 'title="Samples" style="width: 100%; height: 560px; border: 0"'
    return f'<p>{html.escape(about)}</p><iframe {frame} srcdoc="{html.escape(page)}"></iframe>'


def _vocabulary(store: Store, manifest: Manifest) -> Vocabulary:
    if (file := manifest.tokenizer.file) not in _vocabularies:
        _vocabularies[file] = read_vocabulary(store, manifest)
    return _vocabularies[file]
