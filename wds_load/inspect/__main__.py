from wds_load.inspect.cli import main

raise SystemExit(main())
