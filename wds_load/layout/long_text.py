# MOVED
from wds_load.layout.vocabulary import WINDOW as WINDOW
