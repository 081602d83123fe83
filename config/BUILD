load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "config",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//cli:__pkg__",
        "//daemon:__pkg__",
    ],
    deps = [
        "//base",
        "//shm:endpoint",
        "@conda//:abseil",
        "@conda//:utf8",
        "@conda//:yaml",
    ],
)
