# PyTorch for CUDA, which `./dev demo` uses on a machine with a GPU.
name: gradbus-cuda
channels:
  - conda-forge
dependencies:
  - numpy=2.5.4
  - pip
  - python=3.12
  - pip:
      - torch==2.13.0
