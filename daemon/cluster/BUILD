load("//tools/bazel:unity.bzl", "unit_test", "unity")

unity(
    name = "cluster",
    # It uses gRPC; see .bazelrc.
    apart = ["grpc_peer_network.cc"],
    visibility = [
        "//daemon:__pkg__",
        "//tests/scale:__pkg__",
    ],
    deps = [
        "//base",
        "//daemon/auth",
        "//daemon/engine",
        "//daemon/loop",
        "//daemon/queue",
        "//proto:peer",
    ],
)

unit_test(
    name = "cluster_test",
    srcs = [
        "cluster_test.cc",
        "fakes.h",
    ],
    deps = [
        ":cluster",
        "//daemon/queue:fakes",
    ],
)
