load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//tools/bazel:unity.bzl", "unity")

unity(
    name = "gradbus",
    srcs = glob([
        "**/*.cc",
        "**/*.h",
    ]),
    # These need neither gRPC nor CLI11, whose headers take most of the time.
    apart = glob(["recovery/*.cc"]),
    # Nothing here is worth the time that optimizing takes.
    copts = ["-O1"],
    rule = cc_binary,
    visibility = ["//visibility:public"],
    deps = [
        "//base",
        "//client",
        "//config",
        "//gpu:driver",
        "//proto:control",
        "//shm:endpoint",
        "@conda//:abseil",
        "@conda//:cli11",
        "@conda//:fmt",
        "@conda//:utf8",
    ],
)
