load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/bazel:unity.bzl", "unit_test", "unity")

package(default_visibility = [
    "//daemon:__pkg__",
    "//daemon/engine/net:__pkg__",
])

cc_library(
    name = "cpu_budget",
    srcs = ["cpu_budget.cc"],
    hdrs = ["cpu_budget.h"],
    deps = ["@conda//:abseil"],
)

unity(
    name = "host",
    exclude = ["cpu_budget.*"],
    deps = [
        "//base",
        "//daemon/engine",
        "//daemon/loop",
        "//kernel",
    ],
)

unit_test(
    name = "host_engine_test",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":cpu_budget",
        ":host",
    ],
)
