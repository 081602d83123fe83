load("//tools/bazel:unity.bzl", "unity")

unity(
    name = "session",
    visibility = ["//daemon:__pkg__"],
    deps = [
        "//base",
        "//daemon/loop",
        "//daemon/queue",
        "//shm",
        "//shm:endpoint",
        "@conda//:utf8",
    ],
)
