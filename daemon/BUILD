load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//tools/bazel:unity.bzl", "unity")

# The only target that sees all the daemon's parts. It wires them together.
unity(
    name = "gradbusd",
    # These use Protobuf; see .bazelrc.
    apart = [
        "control_handler.cc",
        "diagnostics/diagnosis.cc",
        "diagnostics/merge_reports.cc",
        "diagnostics/status_report.cc",
    ],
    rule = cc_binary,
    visibility = ["//visibility:public"],
    deps = [
        "//base",
        "//config",
        "//daemon/cluster",
        "//daemon/control",
        "//daemon/engine/cuda",
        "//daemon/engine/host",
        "//daemon/engine/host:cpu_budget",
        "//daemon/engine/net",
        "//daemon/loop",
        "//daemon/queue",
        "//daemon/session",
        "//gpu:driver",
        "//gpu:nccl",
        "//kernel",
        "//proto:control",
        "//shm:endpoint",
        "@conda//:abseil_log",
        "@conda//:cli11",
        "@conda//:prometheus",
        "@conda//:spdlog",
    ],
)
