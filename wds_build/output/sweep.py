# MOVED
from wds_load.index.build_files import check_files_present as refuse_losses
from wds_load.index.build_files import clean_up as sweep
from wds_load.index.build_files import is_work_file as is_work_file
