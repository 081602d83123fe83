load("@rules_cc//cc:defs.bzl", "cc_test")
load("//tools/bazel:unity.bzl", "unity")

# End-to-end tests, each with a real daemon. Unit tests lie beside their code.

# The quick tier leaves these out.
LONG = [
    "nodes_test.cc",
    "operations_test.cc",
    "overflow_test.cc",
]

unity(
    name = "short_test",
    timeout = "long",
    srcs = glob(
        ["*_test.cc"],
        exclude = LONG + ["fence_test.cc"],
    ),
    rule = cc_test,
    shard_count = 2,
    deps = [
        "//tests/support:node",
        "//tests/support:raw_client",
    ],
)

unity(
    name = "long_test",
    timeout = "long",
    srcs = LONG,
    rule = cc_test,
    shard_count = 4,
    deps = [
        "//tests/support:node",
        "//tests/support:overflow_cases",
        "//tests/support:random_ops",
    ],
)

# A program of its own, because it replaces operator new.
cc_test(
    name = "fence_test",
    srcs = ["fence_test.cc"],
    deps = ["//tests/support:node"],
)
