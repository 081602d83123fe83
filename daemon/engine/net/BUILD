load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/bazel:unity.bzl", "unity")

# Operations across nodes. UCX is loaded at run time.
unity(
    name = "net",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["network.h"],
    ),
    hdrs = ["network.h"],
    linkopts = ["-ldl"],
    rule = cc_library,
    visibility = ["//daemon:__pkg__"],
    deps = [
        "//base",
        "//daemon:loop",
        "//daemon/engine:numerics",
        "//daemon/engine/host",
        "//daemon/engine/host:kernel",
        "//daemon/plan",
    ],
)
