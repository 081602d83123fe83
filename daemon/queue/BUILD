load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/bazel:unity.bzl", "unit_test", "unity")

unity(
    name = "queue",
    visibility = ["//daemon:__subpackages__"],
    deps = [
        "//base",
        "//daemon/engine",
        "//plan",
    ],
)

cc_library(
    name = "fakes",
    testonly = True,
    hdrs = ["fakes.h"],
    visibility = ["//daemon/cluster:__pkg__"],
    deps = [":queue"],
)

unit_test(
    name = "queue_test",
    srcs = glob(["*_test.cc"]),
    deps = [":fakes"],
)
