"""Offers the libraries and tools of the conda environments as @conda//:NAME.

Most come from environment.yml, and their headers need no rule: ./dev makes that environment's
include folders part of the toolchain. Clang, Open MPI and the headers of Python's modules have
environments of their own, which are installed when a target first needs them.
"""

# Target name to pkg-config modules.
_LIBRARIES = {
    "abseil": ["absl_flat_hash_map", "absl_strings", "absl_time"],
    "abseil_log": ["absl_log_globals", "absl_log_initialize", "absl_log_sink_registry"],
    "boost_interprocess": [],
    "cli11": [],
    "fmt": ["fmt"],
    "grpc": ["grpc++", "protobuf"],
    "gtest": ["gmock_main"],
    "openssl": ["libssl", "libcrypto"],
    "prometheus": ["prometheus-cpp-pull"],
    "protobuf": ["protobuf"],
    "spdlog": ["spdlog"],
    "utf8": ["utf8_range"],
    "yaml": ["yaml-cpp"],
}

_TOOLS = ["grpc_cpp_plugin", "protoc"]

# Nothing links these. A test checks that they export what gradbus looks up at run time.
_VENDOR_LIBRARIES = {
    "libcuda_stub.so": "/targets/x86_64-linux/lib/stubs/libcuda.so",
    "libnccl.so.2": "/lib/libnccl.so.2",
}

_CLANG = """#!/bin/sh
exec "{1}/bin/clang++-22" --target=x86_64-conda-linux-gnu --gcc-toolchain="{0}" \\
  --sysroot="{0}/x86_64-conda-linux-gnu/sysroot" -isystem "{0}/include" -B"{0}/bin" \\
  -L"{0}/lib" -Wl,-rpath,"{0}/lib" -Wno-unused-command-line-argument "$@"
"""

_MPI = """cc_library(
    name = "mpi",
    hdrs = glob(["include/mpi*.h"]),
    includes = ["include"],
    linkopts = ["{0}/lib/libmpi.so", "-Wl,-rpath,{0}/lib"],
    visibility = ["//visibility:public"],
)
"""

# Target name to the folder of its headers in environment-headers.yml's environment.
_HEADERS = {
    "dlpack": "include/dlpack",
    "python": "include/python3.11",
    "xla_ffi": "lib/python3.11/site-packages/jaxlib/include/xla/ffi/api",
}

# What a source writes before the name of one of those headers.
_INCLUDE_PREFIXES = {"dlpack": "/dlpack", "python": "", "xla_ffi": "/xla/ffi/api"}

_HEADER_LIBRARY = """cc_library(
    name = "{0}",
    hdrs = glob(["include/{0}/**/*.h"]),
    includes = ["include/{0}"],
    visibility = ["//visibility:public"],
)
"""

def _toolchain(ctx):
    prefix = ctx.getenv("GRADBUS_BUILD_ENV")
    if not prefix:
        fail("no conda environment is set; run Bazel as ./dev bazel ...")
    return prefix

def _install(ctx, file, **variables):
    """Returns the folder of the environment that `file` describes, installing it if need be."""
    ctx.watch(file)
    result = ctx.execute(
        [ctx.path(Label("//:tools/dev/environment.sh")), ctx.path(file)],
        # Bazel's own PATH is fixed, and may lack the user's micromamba or Python.
        environment = {"PATH": ctx.os.environ["GRADBUS_USER_PATH"]} | variables,
        timeout = 3600,
    )
    if result.return_code:
        fail("could not install %s: %s" % (file.name, result.stderr))
    return result.stdout.strip()

def _flags(ctx, prefix, query, modules):
    if not modules:
        return []
    result = ctx.execute(
        [prefix + "/bin/pkg-config", query] + modules,
        environment = {"PKG_CONFIG_PATH": prefix + "/lib/pkgconfig"},
    )
    if result.return_code:
        fail("pkg-config %s: %s" % (modules, result.stderr))
    return [flag for flag in result.stdout.strip().split(" ") if flag]

def _conda_libraries(ctx):
    prefix = _toolchain(ctx)
    build = ['package(default_visibility = ["//visibility:public"])']
    for name, modules in _LIBRARIES.items():
        cflags = _flags(ctx, prefix, "--cflags-only-other", modules)
        build.append("cc_library(name = %r, defines = %r, linkopts = %r)" % (
            name,
            depset([flag[2:] for flag in cflags if flag.startswith("-D")]).to_list(),
            _flags(ctx, prefix, "--libs-only-l", modules),
        ))
    for tool in _TOOLS:
        ctx.symlink(prefix + "/bin/" + tool, tool)

    # nvcc finds its parts beside the path that it was called by, so a link would not do.
    ctx.file("nvcc", '#!/bin/sh\nexec "{0}/bin/nvcc" -ccbin "{0}/bin/x86_64-conda-linux-gnu-g++" "$@"\n'.format(prefix))
    for name, path in _VENDOR_LIBRARIES.items():
        ctx.symlink(prefix + path, name)
    build.append("exports_files(%r)" % (_TOOLS + ["nvcc"] + _VENDOR_LIBRARIES.keys()))
    build.append('alias(name = "clang++", actual = "@conda_clang//:clang++")')
    build.append('alias(name = "mpi", actual = "@conda_mpi//:mpi")')
    for name in _HEADERS:
        build.append('alias(name = "{0}", actual = "@conda_headers//:{0}")'.format(name))
    ctx.file("BUILD", "\n".join(build))

def _conda_headers(ctx):
    prefix = _install(ctx, Label("//:environment-headers.yml"), PIP_NO_DEPS = "1")
    for name, folder in _HEADERS.items():
        ctx.symlink(prefix + "/" + folder, "include/" + name + _INCLUDE_PREFIXES[name])
    ctx.file("BUILD", "\n".join([_HEADER_LIBRARY.format(name) for name in _HEADERS]))

def _conda_clang(ctx):
    ctx.file("clang++", _CLANG.format(_toolchain(ctx), _install(ctx, Label("//:environment-lint.yml"))))
    ctx.file("BUILD", 'exports_files(["clang++"])')

def _conda_mpi(ctx):
    prefix = _install(ctx, Label("//:environment-mpi.yml"))
    ctx.symlink(prefix + "/include", "include")
    ctx.file("BUILD", _MPI.format(prefix))

conda_libraries = repository_rule(implementation = _conda_libraries)
conda_clang = repository_rule(implementation = _conda_clang)
conda_headers = repository_rule(implementation = _conda_headers)
conda_mpi = repository_rule(implementation = _conda_mpi)
