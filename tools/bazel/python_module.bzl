"""The macro for a compiled module of the Python package."""

load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//tools/bazel:unity.bzl", "unity")

def python_module(name, deps = [], **attributes):
    """Builds NAME.abi3.so, which every Python from 3.10 on loads.

    The module finds libgradbus.so in the package's folder lib. Like that library it carries its own
    C++ runtime, hidden, because frameworks bring theirs in every version.

    Args:
      name: the module's name in the package.
      deps: what it needs apart from Python's headers and libgradbus.so.
      **attributes: as for `unity`.
    """
    unity(
        name = name,
        local_defines = ["Py_LIMITED_API=0x030A0000"],
        deps = deps + ["//client:headers", "@conda//:python"],
        alwayslink = True,
        **attributes
    )
    cc_binary(
        name = name + ".abi3.so",
        additional_linker_inputs = ["//client:libgradbus.so", "//tools/bazel:python_module.map"],
        linkopts = [
            "$(location //client:libgradbus.so)",
            # The C library unwinds a thread that Python ends, and does so with the shared libgcc.
            "-shared-libgcc",
            "-l:libstdc++.a",
            "-Wl,--version-script=$(location //tools/bazel:python_module.map)",
            "-Wl,-rpath,$$ORIGIN/lib",
        ],
        linkshared = True,
        visibility = ["//:__pkg__"],
        deps = [name],
    )
