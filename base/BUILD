load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/bazel:unity.bzl", "unity")

# The vocabulary that every part shares. It depends on nothing of gradbus's.
# Each program links fmt its own way: the client library statically, the others from conda.
unity(
    name = "base",
    srcs = [
        "error.cc",
        "gpu.cc",
        "net_address.cc",
        "operation.cc",
        "ranks.cc",
        "types.cc",
    ],
    hdrs = glob(["*.h"]),
    rule = cc_library,
    visibility = ["//:__subpackages__"],
)

# The CUDA kernels read this too.
exports_files(["types.h"])

filegroup(
    name = "sources",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//tests/fuzz:__pkg__"],
)
