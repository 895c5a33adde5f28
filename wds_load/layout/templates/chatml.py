# MOVED
from wds_load.layout.templates.fixed import ChatML as ChatML
