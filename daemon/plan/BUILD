load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "plan",
    srcs = ["plan.cc"],
    hdrs = [
        "executor.h",
        "plan.h",
    ],
    visibility = [
        "//daemon/engine:__subpackages__",
        "//daemon/queue:__pkg__",
    ],
    deps = ["//base"],
)
