load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "numerics",
    hdrs = ["numerics.h"],
    visibility = [":__subpackages__"],
    deps = ["//base"],
)

exports_files(
    ["numerics.h"],
    visibility = [
        "//daemon/engine/cuda:__pkg__",
        "//tests/fuzz:__pkg__",
    ],
)
