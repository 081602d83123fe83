# The Python that `./dev package` and `./dev bundle` run.
name: gradbus-package
channels:
  - conda-forge
dependencies:
  - hatchling=1.32.4
  - python=3.12
