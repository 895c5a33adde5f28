"""The row format `chat`, which reads conversations as many trainers and datasets spell them.

conversation  the format itself: a row's columns as a prompt and its answer, or a preference pair
messages      each message's role and content, with its loss `masks` and its `tools`
options       the options of a multiple-choice question
placeholders  the spellings of `<image>` and `<video>`
markers       the row's media, put at those; `inline_media` for media that a message carries
thoughts      `<think>` tags
"""
