# Open MPI, which the benchmark compares gradbus with and one test starts ranks with.
name: gradbus-mpi
channels:
  - conda-forge
dependencies:
  - openmpi=5.0.11
  - ucx=1.22.0
