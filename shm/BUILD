load("//tools/bazel:unity.bzl", "unity")

unity(
    name = "shm",
    exclude = ["endpoint.*"],
    visibility = [
        "//client:__pkg__",
        "//daemon/session:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//base",
        "@conda//:boost_interprocess",
    ],
)

unity(
    name = "endpoint",
    srcs = glob(["endpoint.*"]) + ["protocol.h"],
    visibility = [
        "//cli:__pkg__",
        "//client:__pkg__",
        "//config:__pkg__",
        "//daemon:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = ["//base"],
)
