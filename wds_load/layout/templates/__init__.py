"""Where a chat's roles, texts and images go among the tokens.

fixed            this project's own: `chatml`, `raw` and `plain`. A new one is a class and a line.
jinja_template   a model's own chat template, or a user's
messages         a chat as the messages that such a template takes, with sentinels round its texts
renderer         running such a template, and learning what it can write
"""

from typing import Protocol

from wds_load.errors import DatasetError
from wds_load.format.manifest import ChatTemplate
from wds_load.layout.images.rule import ImageRule, VideoRule
from wds_load.layout.settings import LayoutSettings
from wds_load.layout.templates.fixed import FIXED_TEMPLATES
from wds_load.layout.turns import Chat
from wds_load.layout.vocabulary import Vocabulary
from wds_load.layout.writer import SequenceWriter


class Template(Protocol):
    #: Whether its text is tokenised as one string, also across the edges of the loss.
    seamless: bool
    #: The added tokens without which it can write no chat.
    tokens: tuple[str, ...]
    #: The form in which it writes a video that is given to the model, if it has one.
    video: VideoRule | None

    def write(self, chat: Chat, writer: SequenceWriter) -> None:
        """Raises `LayoutError` for a chat that it has no form for."""


def open_template(
    settings: LayoutSettings,
    vocabulary: Vocabulary,
    images: ImageRule | None,
    chat_template: ChatTemplate | None,
    bos_ids: tuple[int, ...],
) -> Template:
    if settings.template in FIXED_TEMPLATES:
        return FIXED_TEMPLATES[settings.template](bos_ids, vocabulary.eos_id)
    if chat_template is None:
        raise DatasetError(f"the template is {settings.template!r}, and its text is missing")
    # Only these templates need jinja2.
    from wds_load.layout.templates.jinja_template import JinjaTemplate

    return JinjaTemplate(chat_template, vocabulary, images, settings, bos_ids)
