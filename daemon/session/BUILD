load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "session",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//daemon:__pkg__"],
    deps = [
        "//base",
        "//shm",
        "//shm:endpoint",
        "@conda//:utf8",
    ],
)

filegroup(
    name = "sources",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//tests/fuzz:__pkg__"],
)
