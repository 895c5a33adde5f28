"""Where a chat becomes tokens. The builder, the views and the inspector share it.

    Chat --render_chat--> text and control ids --Vocabulary.encode_batch--> finish --> TokenSequence

assemble      those steps: start here
turns         their input: chats, turns and parts
settings      the layout's options, which a dataset records
templates/    where roles, texts and images go: our fixed templates, or a model's own Jinja
images/       how many tokens an image takes, and between which markers
writer        what templates write to; it finds the loss spans, the parts and the transitions
buffer        the text and control ids that it has written, until they are tokenised
vocabulary    the tokenizer, in which users' text never becomes a control token
words         its cache of words, for tokenizers that tokenise each word alone
disassemble   a stored sample back to its chat
chats         that chat as transformers' messages
cutting       truncating a sequence, and taking a window of a document
codes         image codes among the ids, and the built-in code
"""
