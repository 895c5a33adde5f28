"""What is known of a dataset from its manifest and its index, and the checks of its files.

dataset_files  reading and checking the manifest, tables, tokenizer and rejects
build_files    the same for an unfinished build
catalog        `Catalog`: the shards and samples of one or more datasets, numbered as *rows*
ids            finding samples by id, and ids that are bound to a sample's content
compatible     which datasets may be loaded together
selection      `Selection`: the rows that splits, tasks, filters and limits choose; `Damage`
filters        the two filters: subset files, and `where` on kept columns
statistics     sums and histograms of the index's counts, and what its kept columns hold
integrity      hashing a file, walking a shard, rebuilding its sidecar, finding repeated ids
"""
