workspace(name = "gradbus")

load("//tools/bazel:conda.bzl", "conda_clang", "conda_headers", "conda_libraries", "conda_mpi")

# Bazel's own C++ toolchain loads rules_cc. This stand-in keeps the build off the network.
local_repository(
    name = "rules_cc",
    path = "tools/bazel/rules_cc",
)

conda_libraries(name = "conda")

conda_clang(name = "conda_clang")

conda_headers(name = "conda_headers")

conda_mpi(name = "conda_mpi")
