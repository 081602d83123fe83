load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "gradbus",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    # Nothing here is worth the time that optimizing takes.
    copts = ["-O1"],
    visibility = ["//visibility:public"],
    deps = [
        "//base",
        "//client",
        "//config",
        "//proto:control",
        "//shm:endpoint",
        "@conda//:abseil",
        "@conda//:cli11",
        "@conda//:fmt",
        "@conda//:utf8",
    ],
)
