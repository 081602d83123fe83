load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/bazel:unity.bzl", "unity")

unity(
    name = "shm",
    srcs = [
        "channel.cc",
        "segment.cc",
        "signal.cc",
        "socket.cc",
    ],
    hdrs = [
        "channel.h",
        "messages.h",
        "protocol.h",
        "segment.h",
        "signal.h",
        "socket.h",
        "wire_error.h",
    ],
    rule = cc_library,
    visibility = [
        "//client:__pkg__",
        "//daemon/session:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//base",
        "@conda//:boost_interprocess",
    ],
)

cc_library(
    name = "endpoint",
    srcs = [
        "endpoint.cc",
        "protocol.h",
    ],
    hdrs = ["endpoint.h"],
    visibility = [
        "//cli:__pkg__",
        "//client:__pkg__",
        "//config:__pkg__",
        "//daemon:__pkg__",
        "//daemon/control:__pkg__",
        "//daemon/session:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = ["//base"],
)

filegroup(
    name = "sources",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//tests/fuzz:__pkg__"],
)
