load("//tools/bazel:unity.bzl", "unity")

unity(
    name = "config",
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
