"""Thousands of tiny tasks beside LocalCluster, and large ones, which must not fill the memory."""

from harness import BESIDE_LOCAL_CLUSTER, compare_with_local_cluster, parse_arguments

if __name__ == "__main__":
    arguments = parse_arguments(__doc__, **BESIDE_LOCAL_CLUSTER)
    compare_with_local_cluster("Tiny tasks", "programs_case.py", ("mapped", "chunks"), arguments)
    compare_with_local_cluster("Large root tasks", "programs_case.py", ("roots",), arguments)
