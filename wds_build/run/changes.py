# MOVED
from wds_build.run.agreement import ContentCheck as ContentCheck
from wds_build.run.agreement import refuse_changes as refuse
from wds_build.run.agreement import source_changes as source_changes
