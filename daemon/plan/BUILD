load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "plan",
    srcs = [
        "fair_share.cc",
        "plan.cc",
    ],
    hdrs = [
        "executor.h",
        "fair_share.h",
        "plan.h",
    ],
    visibility = [
        "//daemon/engine:__subpackages__",
        "//daemon/queue:__pkg__",
    ],
    deps = ["//base"],
)

filegroup(
    name = "sources",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//tests/fuzz:__pkg__"],
)
