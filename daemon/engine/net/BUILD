load("@rules_cc//cc:defs.bzl", "cc_library")

# Operations across nodes. UCX is loaded at run time.
cc_library(
    name = "net",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["network.h"],
    ),
    hdrs = ["network.h"],
    linkopts = ["-ldl"],
    visibility = ["//daemon:__pkg__"],
    deps = [
        "//base",
        "//daemon:loop",
        "//daemon/engine:numerics",
        "//daemon/engine/host",
        "//daemon/engine/host:kernel",
        "//daemon/plan",
    ],
)
