load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "session",
    srcs = [
        "listener.cc",
        "rank_channel.cc",
        "session.cc",
    ],
    hdrs = glob(["*.h"]),
    visibility = ["//daemon:__pkg__"],
    deps = [
        "//base",
        "//shm",
        "//shm:endpoint",
        "@conda//:abseil",
        "@conda//:utf8",
    ],
)
