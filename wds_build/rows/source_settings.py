# MOVED
from wds_build.config import BuildConfig as SourceSettings
