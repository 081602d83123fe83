# Python and the frameworks. They live apart from environment.yml because PyTorch and Bazel need
# different versions of Protobuf and Abseil.
name: gradbus-python
channels:
  - conda-forge
dependencies:
  - accelerate=1.13.0
  - hatchling=1.32.4
  - matplotlib-base=3.11.2
  - ml_dtypes=0.5.4
  - mypy=1.20.0
  - numpy=2.5.4
  - pip
  - pytest=9.1.1
  - pytest-timeout=2.4.0
  - pytest-xdist=3.8.0
  - python=3.12
  - pytorch-cpu=2.13.0
  - ruff=0.16.9
  - transformers=5.17.0
  - pip:
      - jax==0.10.2
      - lightning==2.6.6
      - mindspore==2.10.0
      - peft==0.22.0
