load("@rules_cc//cc:defs.bzl", "cc_binary")

# The only target that sees all the daemon's parts. It wires them together.
cc_binary(
    name = "gradbusd",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//visibility:public"],
    deps = [
        "//base",
        "//daemon/control",
        "//daemon/engine/cuda",
        "//daemon/engine/host",
        "//daemon/engine/host:cpu_budget",
        "//daemon/engine/host:kernel",
        "//daemon/queue",
        "//daemon/session",
        "//proto:control",
        "//shm:endpoint",
        "@conda//:cli11",
        "@conda//:spdlog",
    ],
)
