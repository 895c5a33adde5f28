# MOVED
from wds_build.model.tokenizer import chat_template as chat_template
