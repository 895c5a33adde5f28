from wds_build.cli import program

raise SystemExit(program())
