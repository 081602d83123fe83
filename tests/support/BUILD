load("@rules_cc//cc:defs.bzl", "cc_library")

package(
    default_testonly = True,
    default_visibility = ["//:__subpackages__"],
)

cc_library(
    name = "reference",
    srcs = ["reference.cc"],
    hdrs = ["reference.h"],
    deps = ["//base"],
)

cc_library(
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

cc_library(
    name = "trial",
    srcs = [
        "story.cc",
        "story.h",
        "trial.cc",
    ],
    hdrs = ["trial.h"],
    deps = [
        ":node",
        ":reference",
    ],
)
