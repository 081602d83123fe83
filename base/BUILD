load("//tools/bazel:unity.bzl", "unity")

# The vocabulary that every part shares. It depends on nothing of gradbus's.
# Each program links fmt its own way: the client library statically, the others from conda.
unity(
    name = "base",
    visibility = ["//:__subpackages__"],
)

# The CUDA kernels read this too.
exports_files(["types.h"])
