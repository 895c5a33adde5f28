"""Where a chat's roles, texts and images go among the tokens. A new kind is a file and a line."""

from typing import Protocol

from wds_load.errors import DatasetError
from wds_load.format.manifest import ChatTemplate
from wds_load.layout.images.rule import ImageRule, VideoRule
from wds_load.layout.settings import LayoutSettings
from wds_load.layout.templates.chatml import ChatML
from wds_load.layout.templates.fixed import Fixed
from wds_load.layout.templates.jinja import Jinja
from wds_load.layout.templates.plain import Plain
from wds_load.layout.templates.raw import Raw
from wds_load.layout.turns import Chat
from wds_load.layout.vocabulary import Vocabulary
from wds_load.layout.writer import Writer

_FIXED: dict[str, type[Fixed]] = {"chatml": ChatML, "raw": Raw, "plain": Plain}


class Template(Protocol):
    #: See `Tape`.
    seamless: bool
    #: The added tokens without which it can write no chat.
    tokens: tuple[str, ...]
    #: The form in which it writes a video that is given to the model, if it has one.
    video: VideoRule | None

    def write(self, chat: Chat, writer: Writer) -> None:
        """Raises `LayoutError` for a chat that it has no form for."""


def open_template(
    settings: LayoutSettings,
    vocabulary: Vocabulary,
    images: ImageRule | None,
    chat_template: ChatTemplate | None,
    bos_ids: tuple[int, ...],
) -> Template:
    if settings.template in _FIXED:
        return _FIXED[settings.template](bos_ids, vocabulary.eos_id)
    if chat_template is None:
        raise DatasetError(f"the template is {settings.template!r}, and its text is missing")
    return Jinja(chat_template, vocabulary, images, settings, bos_ids)
