# The compilers and libraries that build the product. `./dev` installs them on first use.
# Any edit moves the compiler to a new folder, and so makes Bazel compile everything again.
name: gradbus-build
channels:
  - conda-forge
dependencies:
  - bazel=7.7.1
  - cli11=2.7.2
  - cuda-cudart-dev_linux-64=12.9.79
  - cuda-driver-dev_linux-64=12.9.79
  - cuda-nvcc-dev_linux-64=12.9.86
  - cuda-nvcc-tools=12.9.86
  - fmt=12.1.0
  - gmock=1.17.0
  - gtest=1.17.0
  - gxx_linux-64=14.4.0
  - libabseil=20260107.1
  - libboost-headers=1.91.0
  - libgrpc=1.78.1
  - libhwy=1.4.0
  - libprotobuf=6.33.5
  - nccl=2.32.3.1
  - patchelf=0.19.2
  - pkg-config=0.29.2
  - prometheus-cpp=1.3.0
  - spdlog=1.17.0
  - sysroot_linux-64=2.28
  - ucx=1.22.0
  - yaml-cpp=0.8.0
  - zlib=1.3.2
