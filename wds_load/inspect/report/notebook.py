# MOVED
from wds_load.inspect.report.cards import notebook_html as notebook_html
