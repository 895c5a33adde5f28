"""Views: training examples made from stored records while they are loaded. No torch.

view       what every view is
media      images, edits and videos, plain and in chat wordings
lengths    bounds on their lengths that hold for any tokenizer
documents  windows of text, plain and as chat
stored     samples as they are
wordings   the instructions of the chat views
keys       a mixture's weights, checked against its sources
"""

from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.views.documents import ChatText, Windows
from wds_load.views.media import FORMS, MediaView
from wds_load.views.view import View

VIEWS: dict[str, View] = {
    "text": Windows(),
    **{form.name: MediaView((form,)) for form in FORMS},
    "chat_text": ChatText(),
    "chat_mm": MediaView(FORMS, worded=True),
}


def available_views(catalog: Catalog, rows: Ints) -> list[str]:
    return [name for name, view in VIEWS.items() if view.serves(catalog.counts, rows).any()]
