"""A model's own chat template, or a user's: the ids that `apply_chat_template` gives, with spans.

    sandbox     runs the template
    dialect     learns which form of message it takes, and how it opens and ends an answer
    messages    gives it a chat, with `marks` round each text
    rendering   finds the parts and the answers in what it wrote

That text is then written to the tape in order, and tokenised as one string.
"""

from wds_load.layout.templates.jinja.template import Jinja

__all__ = ["Jinja"]
