load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/bazel:unity.bzl", "unity")

HEADERS = [
    "cluster.h",
    "interface.h",
    "options.h",
]

unity(
    name = "cluster",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = HEADERS,
    ),
    hdrs = HEADERS,
    rule = cc_library,
    visibility = ["//daemon:__pkg__"],
    deps = [
        "//base",
        "//daemon:loop",
        "//daemon/plan",
        "//daemon/queue",
        "//proto:peer",
    ],
)
