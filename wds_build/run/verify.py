# MOVED
from wds_build.run.provenance import verify_provenance as verify
