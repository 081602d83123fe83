load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//tools/bazel:unity.bzl", "unity")

cc_library(
    name = "headers",
    hdrs = glob(["include/*"]),
    includes = ["include"],
    visibility = ["//client:__subpackages__"],
)

# The client as a static library.
unity(
    name = "client",
    # What no operation runs. .bazelrc compiles it for size.
    apart = glob(["snapshot/*.cc"]) + [
        "daemon_choice.cc",
        "discovery.cc",
        "exit_status.cc",
        "fmt_runtime.cc",
        "gpu/graph_capture.cc",
        "job_key.cc",
        "join_message.cc",
        "launch_identity.cc",
        "launcher_env.cc",
        "private_settings.cc",
        "process_info.cc",
        "ticket.cc",
    ],
    exclude = [
        "include/*",
        "python/**",
        "terminate_handler.cc",
    ],
    linkopts = [
        "-ldl",
        "-pthread",
    ],
    visibility = [
        "//bench:__subpackages__",
        "//cli:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [
        ":headers",
        "//base",
        "//gpu:driver",
        "//kernel:kernel_without_casts",
        "//plan",
        "//shm",
        "//shm:endpoint",
    ],
    alwayslink = True,
)

# Carries its own C++ runtime, hidden, because frameworks bring theirs in every version.
cc_binary(
    name = "libgradbus.so",
    srcs = ["terminate_handler.cc"],
    additional_linker_inputs = ["libgradbus.map"],
    linkopts = [
        "-static-libgcc",
        "-l:libstdc++.a",
        "-Wl,--version-script=$(location libgradbus.map)",
        "-Wl,-soname,libgradbus.so",
        "-Wl,--no-undefined",
        # Its fork handlers and thread-local errors must outlive a dlclose().
        "-Wl,-z,nodelete",
    ],
    linkshared = True,
    visibility = ["//visibility:public"],
    deps = [":client"],
)
