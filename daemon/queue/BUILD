load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")
load("//tools/bazel:unity.bzl", "unity")

unity(
    name = "queue",
    srcs = [
        "group.cc",
        "group_across_nodes.cc",
        "queue.cc",
        "recorder.cc",
        "roll.cc",
        "stragglers.cc",
    ],
    hdrs = [
        "group.h",
        "queue.h",
        "recorder.h",
        "roll.h",
        "statistics.h",
        "status.h",
        "stragglers.h",
        "tie.h",
    ],
    rule = cc_library,
    visibility = [
        "//daemon:__pkg__",
        "//daemon/cluster:__pkg__",
    ],
    deps = [
        "//base",
        "//daemon/plan",
    ],
)

cc_test(
    name = "queue_test",
    srcs = glob(["*_test.cc"]) + ["fakes.h"],
    tags = ["one-thread"],
    deps = [
        ":queue",
        "@conda//:fmt",
        "@conda//:gtest",
    ],
)

filegroup(
    name = "sources",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["*_test.cc"],
    ),
    visibility = ["//tests/fuzz:__pkg__"],
)
