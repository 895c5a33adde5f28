# MOVED
from wds_load.format.batch_arrays import BatchArrays as Bundle
from wds_load.format.batch_arrays import RecordHeaders as Heads
from wds_load.format.batch_arrays import ImageTables as Tables
from wds_load.format.batch_arrays import arrays_of as bundle_samples
from wds_load.format.batch_arrays import tables_of as tables_of
