"""Running a build: a fixed list of units, any number of workers, and the last one finishes it.

    job -> plan (units) -> worker (pipeline, partial shards, completion markers) -> finish

`build` puts the steps in order. `job` cuts the source into units, `agreement` commits the plan,
`devices` chooses the hardware and this command's part, `worker` builds units, `shards` writes and
compacts their output, `finish` writes the index and the manifest, and `report` counts.
`changes` refuses what differs from the build so far, `appending` applies a dataset's rules to new
rows, and `reuse`, `repair` and `provenance` are `--reuse`, `--repair` and `--verify`.
`children` runs a worker in a process of its own: for each of a command's GPUs, and on Dask, where
`cluster` is the driver and `cluster_worker` the rest.

Workers never talk to each other. All that they share is in OUT, where every file but
`dataset.json` is named for its content or created only if absent.
"""
