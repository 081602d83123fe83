"""Macros for the usual targets of a folder, so that adding a file needs no change to its BUILD."""

load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

def unity(name, rule = cc_library, srcs = None, exclude = [], deps = [], apart = [], **attributes):
    """Compiles a target's sources as one translation unit.

    Most of a file's time goes to the libraries' headers and templates, so this is about three times
    as quick. The price is that names in anonymous namespaces must differ within a folder.

    Args:
      name: as for `rule`. The filegroup NAME.files lists the sources, for the fuzzers.
      rule: cc_library, cc_binary or cc_test.
      srcs: the sources and headers. By default they are all of the package's, except tests.
      exclude: patterns to leave out of that default.
      deps: as for `rule`.
      apart: those of `srcs` that form a second unit, NAME.apart.cc, which may have other flags.
      **attributes: as for `rule`. Unless `hdrs` is given, a library exports all its headers.
    """
    if srcs == None:
        srcs = native.glob(["**/*.cc", "**/*.h"], exclude = ["*_test.cc", "fakes.h"] + exclude)
    native.filegroup(name = name + ".files", srcs = srcs, visibility = ["//tests/fuzz:__pkg__"])
    sources = [file for file in srcs if file.endswith(".cc")]
    if rule == cc_library:
        attributes.setdefault("hdrs", [file for file in srcs if file.endswith(".h")])
    units = {name + ".unity.cc": [file for file in sources if file not in apart]}
    if apart:
        units[name + ".apart.cc"] = apart
    for unit, files in units.items():
        native.genrule(
            name = "write_" + unit,
            outs = [unit],
            cmd = "printf '#include \"%s/%%s\"\\n' %s >$@" % (native.package_name(), " ".join(files)),
        )
    cc_library(name = name + ".sources", textual_hdrs = sources)
    rule(
        name = name,
        srcs = units.keys() + [file for file in srcs if file not in sources + attributes.get("hdrs", [])],
        deps = deps + [name + ".sources"],
        **attributes
    )

def unit_test(name, deps, srcs = None, **attributes):
    """Declares a GoogleTest program that has one thread, and so does not run under TSan.

    Args:
      name: as for cc_test.
      deps: what it needs apart from GoogleTest and fmt.
      srcs: as for cc_test. The default is NAME.cc.
      **attributes: as for cc_test.
    """
    unity(
        name = name,
        rule = cc_test,
        srcs = srcs or [name + ".cc"],
        tags = ["one-thread"],
        deps = deps + ["@conda//:fmt", "@conda//:gtest"],
        **attributes
    )
