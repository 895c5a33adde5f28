import sys

from wds_build.upload.cli import main

sys.exit(main())
