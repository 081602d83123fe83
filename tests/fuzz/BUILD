# libFuzzer needs Clang, and the rest of the project builds with GCC. So these rules compile what
# the fuzzers reach by themselves, as one translation unit, which is several times quicker.
#
# To fuzz for longer: ./dev bazel run //tests/fuzz:session_test -- -seed=0 -runs=-1 -max_total_time=600

CLANG = " ".join([
    "$(location @conda//:clang++) -std=c++20 -O1 -gline-tables-only -I. -DFMT_HEADER_ONLY",
    "-D_GLIBCXX_ASSERTIONS -fsanitize=address,undefined -fno-sanitize-recover=all",
])

SOURCES = [
    "daemon.cc",
    "daemon.h",
    "//base:base.files",
    "//daemon/engine:engine.files",
    "//daemon/engine/host:host.files",
    "//kernel:kernel.h",
    "//daemon/loop:loop.files",
    "//plan:plan.files",
    "//daemon/queue:queue.files",
    "//daemon/session:session.files",
    "//shm:endpoint.files",
    "//shm:shm.files",
]

genrule(
    name = "daemon",
    srcs = SOURCES,
    outs = ["daemon.o"],
    cmd = "printf '#include \"%s\"\\n' $(SRCS) | grep '[.]cc' | " + CLANG + " -fsanitize=fuzzer-no-link -xc++ -c - -o $@",
    tools = ["@conda//:clang++"],
)

[
    (
        genrule(
            name = "link_" + name,
            srcs = SOURCES + [
                name + "_fuzzer.cc",
                "daemon.o",
            ],
            outs = [name + "_fuzzer"],
            cmd = CLANG + " -fsanitize=fuzzer $(location %s_fuzzer.cc) $(location daemon.o) -lutf8_range -o $@" % name,
            tools = ["@conda//:clang++"],
        ),
        # buildifier: disable=native-sh-test
        sh_test(
            name = name + "_test",
            srcs = [name + "_fuzzer"],
            args = [
                "-seed=1",
                "-runs=%d" % runs,
                "-max_len=256",
                "-len_control=0",
            ],
            tags = ["has-own-sanitizers"],
        ),
    )
    for name, runs in {
        "descriptor": 20000,
        "mailbox": 10000,
        "session": 5000,
    }.items()
]
