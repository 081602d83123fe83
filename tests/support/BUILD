load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/bazel:unity.bzl", "unity")

package(
    default_testonly = True,
    default_visibility = ["//:__subpackages__"],
)

cc_library(
    name = "reference",
    srcs = ["reference.cc"],
    hdrs = ["reference.h"],
    deps = [
        "//base",
        "@conda//:abseil",
    ],
)

unity(
    name = "node",
    srcs = [
        "node_test_fixture.cc",
        "process.cc",
    ],
    hdrs = [
        "node_test_fixture.h",
        "process.h",
    ],
    data = [
        "tsan.supp",
        "//daemon:gradbusd",
    ],
    deps = [
        "//client",
        "@conda//:gtest",
    ],
)

cc_library(
    name = "raw_client",
    hdrs = ["raw_client.h"],
    deps = [
        "//shm",
        "//shm:endpoint",
    ],
)

unity(
    name = "random_ops",
    srcs = [
        "random_case.cc",
        "random_case.h",
        "random_ops.cc",
    ],
    hdrs = ["random_ops.h"],
    deps = [
        ":node",
        ":reference",
    ],
)

cc_library(
    name = "overflow_cases",
    srcs = ["overflow_cases.cc"],
    hdrs = ["overflow_cases.h"],
    deps = [
        ":node",
        ":random_ops",
        ":reference",
    ],
)
