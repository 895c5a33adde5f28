# MOVED
from wds_load.layout.templates.renderer import TODAY as TODAY
from wds_load.layout.templates.renderer import Renderer as Sandbox
