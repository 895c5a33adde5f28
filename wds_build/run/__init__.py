"""Running a build: a fixed list of units, any workers, and whoever ends last finishes it.

    job -> plan -> worker (units, pipeline, markers) -> finish (join, tally) -> sweep

Workers never talk to each other. All that they share is in OUT, where every file but
`dataset.json` is named for its content or created only if absent.
"""
