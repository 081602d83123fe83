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
        "//daemon/engine:numerics",
        "//daemon/engine/host",
        "//daemon/engine/host:kernel",
        "//daemon/loop",
    ],
)
