# The headers that the Python package's compiled modules are built against. Bazel installs this
# environment, without the dependencies of its pip packages, and nothing in it is run or shipped.
name: gradbus-headers
channels:
  - conda-forge
dependencies:
  - dlpack=1.3
  - pip
  # The oldest version whose stable ABI declares the buffer protocol.
  - python=3.11
  - pip:
      - jaxlib==0.10.2
