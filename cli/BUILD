load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "gradbus",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//visibility:public"],
    deps = [
        "//base",
        "//client",
        "//proto:control",
        "//shm:endpoint",
        "@conda//:abseil",
        "@conda//:cli11",
        "@conda//:fmt",
    ],
)
