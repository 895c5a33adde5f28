# MOVED
from wds_build.options import load_function as load_function
from wds_build.options import name_of as name_of
