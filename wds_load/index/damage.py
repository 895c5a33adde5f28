# MOVED
from wds_load.index.selection import STRICT as STRICT
from wds_load.index.selection import Damage as Damage
from wds_load.index.selection import name_fault as name_fault
