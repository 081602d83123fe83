load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/bazel:unity.bzl", "unity")

unity(
    name = "plan",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    rule = cc_library,
    visibility = [
        "//daemon/cluster:__pkg__",
        "//daemon/engine:__subpackages__",
        "//daemon/queue:__pkg__",
    ],
    deps = ["//base"],
)

filegroup(
    name = "sources",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//tests/fuzz:__pkg__"],
)
