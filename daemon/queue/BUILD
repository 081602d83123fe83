load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

cc_library(
    name = "queue",
    srcs = [
        "group.cc",
        "mismatch.cc",
        "mismatch.h",
        "queue.cc",
    ],
    hdrs = [
        "group.h",
        "queue.h",
        "status.h",
    ],
    visibility = ["//daemon:__pkg__"],
    deps = [
        "//base",
        "//daemon/plan",
        "@conda//:abseil",
    ],
)

cc_test(
    name = "queue_test",
    srcs = ["queue_test.cc"],
    tags = ["one-thread"],
    deps = [
        ":queue",
        "@conda//:fmt",
        "@conda//:gtest",
    ],
)
