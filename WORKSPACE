workspace(name = "gradbus")

load("//tools/bazel:conda.bzl", "conda_libraries")

# Bazel's own C++ toolchain loads rules_cc. This stand-in keeps the build off the network.
local_repository(
    name = "rules_cc",
    path = "tools/bazel/rules_cc",
)

conda_libraries(name = "conda")
