# MOVED
from wds_build.rows.plugin import function_digest as function_digest
