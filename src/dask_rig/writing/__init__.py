"""`write`: computing a collection into files, so that running it again continues the run.

    api -> fingerprint, digests, inputs     what this run is, to compare with the folder's
        -> output, lease                    the folder: its manifest, its parts, its one writer
        -> graph, checks                    the tasks for the partitions that are missing
        -> sinks                            a partition as Parquet, JSON Lines or Zarr
        -> progress, report                 what the user sees

See docs/writing.md, which also has the format.
"""
