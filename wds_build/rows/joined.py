# MOVED
from wds_build.rows.kept_columns import Joined as Joined
from wds_build.rows.kept_columns import JoinedFile as JoinedFile
