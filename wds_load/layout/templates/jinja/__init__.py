# MOVED
from wds_load.layout.templates.jinja_template import JinjaTemplate as Jinja
