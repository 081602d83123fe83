load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//tools/bazel:unity.bzl", "unit_test", "unity")

package(default_testonly = True)

# Thousands of daemons' clusters, queues and inter-node engines in one process.
unity(
    name = "simulation",
    exclude = ["simulate.cc"],
    deps = [
        "//daemon/cluster",
        "//daemon/engine/net",
        "@conda//:fmt",
    ],
)

unit_test(
    name = "scale_test",
    deps = [":simulation"],
)

cc_binary(
    name = "simulate",
    srcs = ["simulate.cc"],
    deps = [":simulation"],
)
