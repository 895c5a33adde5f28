"""Before the first shard: a few probe chats, laid out by us and by the model's own code.

A difference stops the build, since a model trained on other ids than it is later given shows no
error.

probes       what is compared
processors   loading as much of the model's processor as will load
reference    each comparison with it
differences  the error that shows both sides
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from importlib.metadata import version

from tokenizers import Tokenizer

from wds_build.model.chat_template import chat_template, sources_of
from wds_build.model.model import Model
from wds_build.model.proof.differences import require_equal
from wds_build.model.proof.probes import ASKED, CHATS, LISTED, TEXT
from wds_build.model.proof.processors import attempt
from wds_build.model.proof.reference import Reference
from wds_load.errors import DatasetError
from wds_load.format.manifest import TOKENIZER_NAME
from wds_load.layout.assemble import Layout, assemble, assemble_document
from wds_load.layout.settings import LayoutSettings
from wds_load.layout.templates.jinja.sandbox import TODAY
from wds_load.layout.turns import Chat, LayoutError, Thought, Turn


def prove(model: Model) -> list[str]:
    """The report's lines on the template and on what was compared. A difference is raised."""
    settings = model.layout.settings
    lines = [f"template: {settings.template}"]
    if model.checkpoint is None:
        return lines
    # Flags that add to a chat are no part of the model's own form.
    own = model.own_form.layout if model.own_form else {}
    layout = replace(model.layout, settings=LayoutSettings(settings.template, **own))
    if template := layout.chat_template:
        # transformers can print no other date.
        variables = template.variables | {TODAY: datetime.now().isoformat()}
        layout = replace(layout, chat_template=replace(template, variables=variables))
    compared = []
    if settings.version > 1 and not model.own_form:
        ours = assemble_document(TEXT, layout).input_ids.tolist()[:-1]
        require_equal(layout, "a plain text", ours, model.reference(TEXT).input_ids[: len(ours)])
        compared.append("the tokenizer on a plain text")
    with _quiet():
        reference = Reference(model, layout)
        compared += reference.compare()
    lines.append(f"equal to the model's own code: {'; '.join(compared) or 'nothing was compared'}")
    if reference.left_out:
        lines.append(f"not compared: {'; '.join(reference.left_out)}")
    if layout.chat_template is None and (differing := _own_template_differs(model)):
        lines.append(
            f"notice: the model's own chat template gives other tokens than {settings.template} "
            f"for {', '.join(differing)}. --template model uses its own."
        )
    if _tokenizer_file_differs(model):
        lines.append(
            f"notice: transformers {version('transformers')} splits some texts otherwise than the "
            "model's tokenizer.json does. The build follows transformers: train, serve and append "
            "with a version that does the same."
        )
    return lines


def _tokenizer_file_differs(model: Model) -> bool:
    """transformers 5 builds many tokenizers from their class, and heeds only part of the file."""
    assert model.checkpoint
    path = model.checkpoint.find(TOKENIZER_NAME)
    if path is None or (saved := attempt(lambda: Tokenizer.from_file(str(path)))) is None:
        return False
    saved.no_padding()
    saved.no_truncation()
    loaded: list[int] = model.reference(LISTED, add_special_tokens=False).input_ids
    return loaded != list(saved.encode(LISTED, add_special_tokens=False).ids)


def _own_template_differs(model: Model) -> list[str]:
    assert model.checkpoint
    differing = []
    with suppress(DatasetError):
        if sources := sources_of(model.own_template):
            template = chat_template(sources, {}, model.own_template)
            settings = replace(model.layout.settings, template="model")
            own = replace(model.layout, settings=settings, chat_template=template)
            for name, chat in CHATS.items():
                if name == "a thought":
                    chat = Chat([ASKED, Turn("assistant", [Thought("Hm."), "Yes."])])
                with suppress(LayoutError):
                    ours, theirs = (_text(layout, chat).rstrip() for layout in (model.layout, own))
                    differing += [name] if ours != theirs else []
    return differing


def _text(layout: Layout, chat: Chat) -> str:
    return layout.vocabulary.decode(assemble(chat, layout).input_ids.tolist())


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers comments on each probe, and on each option that it passes to a template."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)
