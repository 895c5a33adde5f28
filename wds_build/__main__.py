from wds_build.cli import main

raise SystemExit(main())
