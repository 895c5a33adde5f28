# MOVED
from wds_build.pipeline.sample_builder import PendingSample as Draft
from wds_build.pipeline.sample_builder import SampleBuilder as Drafter
