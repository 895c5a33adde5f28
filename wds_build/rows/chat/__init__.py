"""The row format `chat`, which reads conversations as many trainers and datasets spell them.

conversation  a row's columns to a prompt and its answer, or a preference pair; lettered options
messages      a cell to messages: roles, typed parts, loss masks, tools and their calls
markers       messages to turns: media at markers such as `<image>`, and thoughts from `<think>`
"""
