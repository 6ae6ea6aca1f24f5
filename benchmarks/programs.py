"""Seven programs on arrays and dataframes, beside LocalCluster."""

from harness import BESIDE_LOCAL_CLUSTER, compare_with_local_cluster, parse_arguments

PROGRAMS = "anomaly", "stencil", "reversal", "rechunk", "groupby", "shuffle", "broadcast"

if __name__ == "__main__":
    arguments = parse_arguments(__doc__, **BESIDE_LOCAL_CLUSTER)
    compare_with_local_cluster("Data programs", "programs_case.py", PROGRAMS, arguments)
