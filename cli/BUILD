load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "gradbus",
    srcs = [
        "main.cc",
        "run.cc",
        "run.h",
        "status_text.cc",
        "status_text.h",
    ],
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
