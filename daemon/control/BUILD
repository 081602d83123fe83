load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/bazel:unity.bzl", "unity")

unity(
    name = "control",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    apart = ["service.cc"],
    linkopts = ["-lgrpc++_reflection"],
    rule = cc_library,
    visibility = ["//daemon:__pkg__"],
    deps = [
        "//base",
        "//proto:control",
        "//proto:health",
        "//shm:endpoint",
    ],
)
