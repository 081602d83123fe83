load("//tools/bazel:unity.bzl", "unit_test", "unity")

unity(
    name = "plan",
    visibility = [
        "//client:__pkg__",
        "//daemon:__subpackages__",
    ],
    deps = ["//base"],
)

unit_test(
    name = "plan_test",
    srcs = glob(["*_test.cc"]),
    deps = [":plan"],
)
