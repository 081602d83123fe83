load("@rules_cc//cc:defs.bzl", "cc_library")

genrule(
    name = "generate",
    srcs = ["control.proto"],
    outs = [
        "control.grpc.pb.cc",
        "control.grpc.pb.h",
        "control.pb.cc",
        "control.pb.h",
    ],
    cmd = "$(execpath @conda//:protoc) --cpp_out=$(BINDIR) --grpc_out=$(BINDIR)" +
          " --plugin=protoc-gen-grpc=$(execpath @conda//:grpc_cpp_plugin) $<",
    tools = [
        "@conda//:grpc_cpp_plugin",
        "@conda//:protoc",
    ],
)

cc_library(
    name = "control",
    srcs = [
        "control.grpc.pb.cc",
        "control.pb.cc",
    ],
    hdrs = [
        "control.grpc.pb.h",
        "control.pb.h",
    ],
    visibility = [
        "//cli:__pkg__",
        "//daemon:__pkg__",
        "//daemon/control:__pkg__",
    ],
    deps = ["@conda//:grpc"],
)
