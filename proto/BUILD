load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/bazel:unity.bzl", "unity")

[
    (
        genrule(
            name = "generate_" + name,
            srcs = [name + ".proto"],
            outs = [name + suffix for suffix in (".grpc.pb.cc", ".grpc.pb.h", ".pb.cc", ".pb.h")],
            cmd = "$(execpath @conda//:protoc) --cpp_out=$(BINDIR) --grpc_out=$(BINDIR)" +
                  " --plugin=protoc-gen-grpc=$(execpath @conda//:grpc_cpp_plugin) $<",
            tools = [
                "@conda//:grpc_cpp_plugin",
                "@conda//:protoc",
            ],
        ),
        unity(
            name = name,
            srcs = [
                name + ".grpc.pb.cc",
                name + ".pb.cc",
            ],
            hdrs = [
                name + ".grpc.pb.h",
                name + ".pb.h",
            ],
            visibility = users,
            deps = ["@conda//:grpc"],
        ),
    )
    for name, users in {
        "control": [
            "//cli:__pkg__",
            "//daemon:__pkg__",
            "//daemon/control:__pkg__",
        ],
        "peer": ["//daemon/cluster:__pkg__"],
    }.items()
]

genrule(
    name = "generate_health",
    srcs = ["health.proto"],
    outs = [
        "health.pb.cc",
        "health.pb.h",
    ],
    cmd = "$(execpath @conda//:protoc) --cpp_out=$(BINDIR) $<",
    tools = ["@conda//:protoc"],
)

# Linking it registers its descriptors.
cc_library(
    name = "health",
    srcs = [":generate_health"],
    visibility = ["//daemon/control:__pkg__"],
    deps = ["@conda//:protobuf"],
    alwayslink = True,
)
