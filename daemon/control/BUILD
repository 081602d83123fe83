load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "control",
    srcs = ["server.cc"],
    hdrs = ["server.h"],
    visibility = ["//daemon:__pkg__"],
    deps = [
        "//base",
        "//proto:control",
    ],
)
