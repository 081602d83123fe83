load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//tools/bazel:unity.bzl", "unity")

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
unity(
    name = "gradbusd",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = LOOP,
    ),
    # These use Protobuf; see .bazelrc.
    apart = [
        "diagnosis.cc",
        "node_desk.cc",
        "status_report.cc",
        "testimonies.cc",
    ],
    rule = cc_binary,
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
