"""The scheduler's part in a pipeline. It places and delays tasks through their restrictions.

`traversal` finds a graph's steps and the tasks around them. `pools` and `division` say which
workers each may use. `backpressure` holds tasks back until a step requests them, and `throughput`
says how many it requests. `small_results` keeps finished writes from being repeated. `plugin`
ties these to the scheduler.
"""
