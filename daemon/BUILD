load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

LOOP = [
    "mailbox.h",
    "poller.cc",
    "poller.h",
]

# How the parts wait for descriptors, and how their threads reach the event loop.
cc_library(
    name = "loop",
    srcs = LOOP,
    visibility = [
        "//daemon/cluster:__pkg__",
        "//daemon/engine/net:__pkg__",
    ],
    deps = ["//base"],
)

# The only target that sees all the daemon's parts. It wires them together.
cc_binary(
    name = "gradbusd",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = LOOP,
    ),
    visibility = ["//visibility:public"],
    deps = [
        ":loop",
        "//base",
        "//config",
        "//daemon/cluster",
        "//daemon/control",
        "//daemon/engine/cuda",
        "//daemon/engine/host",
        "//daemon/engine/host:cpu_budget",
        "//daemon/engine/host:kernel",
        "//daemon/engine/net",
        "//daemon/queue",
        "//daemon/session",
        "//gpu:driver",
        "//gpu:nccl",
        "//proto:control",
        "//shm:endpoint",
        "@conda//:abseil_log",
        "@conda//:cli11",
        "@conda//:prometheus",
        "@conda//:spdlog",
    ],
)
