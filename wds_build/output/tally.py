# MOVED
from wds_build.run.report import StatisticsCounter as Tally
from wds_build.run.report import check_expected as check_expected
from wds_build.run.report import count_splits_by_name as split_by_name
