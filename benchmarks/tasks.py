"""Thousands of tiny tasks beside LocalCluster, which shows the cost of each."""

from harness import BESIDE_LOCAL_CLUSTER, compare_with_local_cluster, parse_arguments

if __name__ == "__main__":
    arguments = parse_arguments(__doc__, **BESIDE_LOCAL_CLUSTER)
    compare_with_local_cluster("Tiny tasks", "programs_case.py", ("mapped", "chunks"), arguments)
