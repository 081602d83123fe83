# PyTorch for the CPU, which `./dev demo` uses on a machine without a GPU.
name: gradbus-demo
channels:
  - conda-forge
dependencies:
  - numpy=2.5.4
  - python=3.12
  - pytorch-cpu=2.13.0
