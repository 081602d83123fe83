load("@rules_cc//cc:defs.bzl", "cc_library")

# The vocabulary that every part shares. It depends on nothing of gradbus's.
# Each program links fmt its own way: the client library statically, the others from conda.
cc_library(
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
