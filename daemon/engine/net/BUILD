load("//tools/bazel:unity.bzl", "unity")

# Operations across nodes. UCX is loaded at run time.
unity(
    name = "net",
    hdrs = ["ucx_transport.h"],
    linkopts = ["-ldl"],
    visibility = ["//daemon:__pkg__"],
    deps = [
        "//base",
        "//daemon/engine",
        "//daemon/engine/host",
        "//daemon/loop",
        "//kernel",
        "//kernel:numerics",
    ],
)
