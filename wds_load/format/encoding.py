# MOVED
from wds_load.format.record import MAX_SAMPLE_BYTES as MAX_SAMPLE_BYTES
from wds_load.format.record import decode_record as decode_record
from wds_load.format.record import decode_sample as decode_sample
from wds_load.format.record import encode_sample as encode_sample
