load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

package(default_visibility = ["//visibility:public"])

cc_library(
    name = "headers",
    hdrs = glob(["include/*"]),
    includes = ["include"],
    visibility = ["//visibility:private"],
)

# The client as a static library.
cc_library(
    name = "client",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    linkopts = [
        "-ldl",
        "-pthread",
    ],
    deps = [
        ":headers",
        "//base",
        "//shm",
        "//shm:endpoint",
    ],
    alwayslink = True,
)

# Carries its own C++ runtime, hidden, because frameworks bring theirs in every version.
cc_binary(
    name = "libgradbus.so",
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
    deps = [":client"],
)
