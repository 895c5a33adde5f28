# MOVED
from wds_build.run.report import Report as Report
from wds_build.run.report import format_report as describe
