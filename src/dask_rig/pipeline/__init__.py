"""A step, such as a model on a GPU, over the batches of a Dask collection.

    mapping -> formats -> layer          in the client: a collection with the step's tasks
    scheduling, missing_resources        in the scheduler: where and when each task runs
    batching -> instances, contract      in a worker: the step, made once and called for each batch

See docs/pipelines.md.
"""
