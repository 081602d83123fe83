"""Compiles a target's sources as one translation unit.

Most of a file's time goes to the libraries' headers and templates, so this is about three times as
quick. The price is that names in anonymous namespaces must differ within a folder.
"""

load("@rules_cc//cc:defs.bzl", "cc_library")

def unity(rule, name, srcs, deps = [], apart = [], **attributes):
    """Calls `rule` with one source that includes the others.

    Args:
      rule: cc_library, cc_binary or cc_test.
      name: as for `rule`.
      srcs: as for `rule`.
      deps: as for `rule`.
      apart: those of `srcs` that form a second unit, NAME.apart.cc, which may have other flags.
      **attributes: as for `rule`.
    """
    sources = [file for file in srcs if file.endswith(".cc")]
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
        srcs = units.keys() + [file for file in srcs if file not in sources],
        deps = deps + [name + ".sources"],
        **attributes
    )
