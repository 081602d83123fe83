load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/bazel:unity.bzl", "unity")

unity(
    name = "config",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    rule = cc_library,
    visibility = [
        "//cli:__pkg__",
        "//daemon:__pkg__",
    ],
    deps = [
        "//base",
        "//shm:endpoint",
        "@conda//:abseil",
        "@conda//:utf8",
        "@conda//:yaml",
    ],
)
