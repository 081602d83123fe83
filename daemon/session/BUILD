load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/bazel:unity.bzl", "unity")

unity(
    name = "session",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    rule = cc_library,
    visibility = ["//daemon:__pkg__"],
    deps = [
        "//base",
        "//shm",
        "//shm:endpoint",
        "@conda//:utf8",
    ],
)

filegroup(
    name = "sources",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//tests/fuzz:__pkg__"],
)
