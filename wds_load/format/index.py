# MOVED
from wds_load.format.tables import COUNT_COLUMNS as COUNT_COLUMNS
from wds_load.format.tables import KEY_COLUMNS as KEY_COLUMNS
from wds_load.format.tables import MAX_INDEXED_CHARACTERS as MAX_INDEXED_CHARACTERS
from wds_load.format.tables import Rows as Rows
from wds_load.format.tables import SIDECAR_COLUMNS as SIDECAR_COLUMNS
from wds_load.format.tables import Table as Table
from wds_load.format.tables import decode_table as decode_table
from wds_load.format.tables import encode_table as encode_table
from wds_load.format.tables import join_tables as join_tables
from wds_load.format.tables import make_sidecar as make_sidecar
from wds_load.format.tables import sidecar_entry as sidecar_entry
