"""Where a chat's roles, texts and images go among the tokens.

fixed            this project's own: `chatml`, `raw` and `plain`. A new one is a class and a line.
jinja_template   a model's own chat template, or a user's
messages         a chat as the messages that such a template takes, with sentinels round its texts
rendering        one chat's text under such a template: where its parts are, and what has loss
forms            a short cut past that, for chats of plain texts
capabilities     learning what such a template can write
renderer         running it
sandbox          compiling it so that it can neither hang nor fill the memory
"""
