// The `gradbus` command: defines its subcommands and flags, and turns errors into exit codes.
#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/limits.h"
#include "base/user_path.h"
#include "base/version.h"
#include "cli/commands.h"
#include "cli/completion.h"
#include "config/file.h"
#include "config/values.h"
#include "shm/endpoint.h"

namespace gradbus::cli {
namespace {

constexpr const char* kJobHelp = "A job's name or number; by default all that you may see";

class CommandLine {
 public:
  CommandLine() {
    app_.ignore_case()->option_defaults()->ignore_case();
    app_.set_version_flag("--version", kVersion);
    app_.failure_message(CLI::FailureMessage::help);
    app_.require_subcommand(1)->fallthrough();
    DefineCommon();
    DefineMonitoring();
    DefineControl();
    DefineConfig();
    DefineRun();
    DefineCompletion();
    app_.footer(
        "Exit codes: 0 done, 1 no daemon or no answer, 2 bad input, 3 not permitted, 4 no such "
        "job, "
        "5 trouble found. See gradbus COMMAND --help.");
  }

  int Run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? kDone : kBadInput;
    }
    return exit_code_;
  }

 private:
  CLI::App* Add(CLI::App& parent, const char* name, const char* help, std::function<int()> command,
                const std::string& more = "") {
    return parent.add_subcommand(name, help)
        ->footer(more + (more.empty() ? "" : "\n") + "Takes --json, --socket and --address too.")
        ->callback([this, command = std::move(command)] { exit_code_ = command(); });
  }

  template <class Duration>
  static CLI::Option* AddDuration(CLI::App* command, const char* flag, Duration& duration,
                                  Milliseconds min, const char* help) {
    const auto read = [flag, min, &duration](const std::string& text) {
      try {
        Milliseconds value;
        config::ReadDuration(CLI::detail::trim_copy(text), {min, std::chrono::weeks(1)}, value);
        duration = value;
      } catch (const Error& error) {
        throw Failure(kBadInput, fmt::format("{}: {}", flag, error.what()));
      }
    };
    return command->add_option_function<std::string>(flag, read, help)->type_name("DURATION");
  }

  void DefineCommon() {
    app_.add_flag("--json", common_.json, "Print JSON");
    CLI::Option* socket =
        app_.add_option(
                "--socket", common_.socket,
                "Which daemon; by default $GRADBUS_SOCKET, the system's, or your private one")
            ->type_name("PATH");
    CLI::Option* address =
        app_.add_option("--address", common_.address, "Or a daemon's control-address, over TCP")
            ->type_name("HOST:PORT")
            ->excludes(socket);
    for (CLI::Option* file :
         {app_.add_option("--tls-cert", common_.tls.certificate, "Your certificate, for --address"),
          app_.add_option("--tls-key", common_.tls.key, "Its private key"),
          app_.add_option("--tls-ca", common_.tls.authority, "The authority of the daemon's")}) {
      address->needs(file->type_name("PATH")->needs(address));
    }
  }

  void DefineMonitoring() {
    Add(app_, "status", "List jobs, groups and ranks, with their operations and bytes", [this] {
      return Status(common_, ready_);
    })->add_flag("--ready", ready_, "Print nothing, and exit with 0 only if the daemon takes jobs");

    CLI::App* top = Add(
        app_, "top", "Show each group's rates, queue and latest rank, live",
        [this] { return Top(common_, interval_, count_); },
        "With --json, each line is one status.");
    AddDuration(top, "--interval", interval_, Milliseconds(10), "Between screens; by default 1s");
    top->add_option("--count", count_, "Exit after so many screens")->check(CLI::PositiveNumber);

    Add(
        app_, "why", "Say whom stalled groups wait for, who straggles, and what has failed",
        [this] { return Why(common_, job_); },
        "It exits with 5 if a group has waited for a second or more. With --json, it adds the "
        "latest operations.")
        ->add_option("job", job_, kJobHelp);

    CLI::App* trace = Add(app_, "trace", "Record a timeline of operations, for Perfetto",
                          [this] { return Trace(common_, job_, duration_, ExpandHome(output_)); });
    trace->add_option("job", job_, kJobHelp);
    AddDuration(trace, "--duration", duration_, Milliseconds(1), "By default 10s");
    trace->add_option("-o,--output", output_, "The file")->type_name("PATH")->capture_default_str();

    Add(
        app_, "doctor", "Check the daemon and its machine, run a reduction, and say what to fix",
        [this] { return Doctor(common_); },
        "Exits with 5 if a check fails; warnings do not count.");
    Add(app_, "version", "Print this program's version, and the daemon's",
        [this] { return Version(common_); });
  }

  void DefineControl() {
    CLI::App* abort = Add(app_, "abort", "Fail a job's groups, so that its ranks get an error",
                          [this] { return Abort(common_, job_, group_, reason_); });
    abort->add_option("job", job_, "Its name or number")->required();
    abort->add_option("--group", group_, "Only this group");
    abort->add_option("--reason", reason_, "For the ranks' errors");

    CLI::App* drain = Add(
        app_, "drain", "Refuse new jobs, and wait until the running ones have ended",
        [this] { return Drain(common_, undo_, timeout_); }, "For administrators.");
    AddDuration(drain, "--timeout", timeout_, {}, "Exit with 5 if jobs remain by then")
        ->excludes(drain->add_flag("--undo", undo_, "Take new jobs again"));
  }

  void DefineConfig() {
    CLI::App& config = *app_.add_subcommand("config", "Show, change or check the daemon's settings")
                            ->require_subcommand(1)
                            ->footer("gradbusd --help lists the keys.");
    Add(config, "get", "Print the settings in effect, and where each comes from", [this] {
      return GetConfig(common_, key_);
    })->add_option("key", key_, "Only the value of this one");
    Add(
        config, "set", "Override settings until the daemon exits: all of them, or none",
        [this] { return SetConfig(common_, words_); }, "For administrators.")
        ->add_option("key", words_, "KEY=VALUE for each")
        ->required();
    Add(
        config, "unset", "End such overrides", [this] { return UnsetConfig(common_, words_); },
        "For administrators.")
        ->add_option("key", words_, "Their keys")
        ->required();
    Add(
        config, "reload", "Have the daemon read its file again: all of it, or none",
        [this] { return ReloadConfig(common_); }, "For administrators.");
    Add(config, "check", "Check that gradbusd would start with a file, and print what it says",
        [this] { return CheckConfig(common_, file_); })
        ->add_option("file", file_, "The YAML file")
        ->envname("GRADBUS_CONFIG")
        ->capture_default_str();
  }

  void DefineRun() {
    CLI::App* run =
        app_.add_subcommand("run", "Run a command once for each rank, and supervise them");
    run->fallthrough(false)->prefix_command();
    run->usage("gradbus [--socket PATH] run -n RANKS [OPTIONS] COMMAND...");
    run->footer(
        "It sets torchrun's variables too, and runs PyTorch's NCCL and Gloo groups on gradbus.\n"
        "If a rank fails it stops the others, unless you pass --max-restarts or --min-ranks.");
    run->add_option("-n,--ranks,--nproc-per-node,--nproc_per_node", run_.ranks,
                    "How many on this node")
        ->required()
        ->check(CLI::Range(1, kMaxRanksPerNode));
    run->add_option("--nnodes", run_.nodes, "How many nodes; by default 1")
        ->check(CLI::Range(1, kMaxNodesPerGroup));
    run->add_option("--node-rank,--node_rank", run_.node_rank, "This node's number, from 0")
        ->check(CLI::Range(0, kMaxNodesPerGroup - 1));
    run->add_option("--master-addr,--master_addr", run_.master_address,
                    "The address of node 0; on several nodes, by default $MASTER_ADDR")
        ->type_name("HOST");
    run->add_option(
           "--master-port,--master_port", run_.master_port,
           "A port there; by default a free one, or on several nodes $MASTER_PORT or 29500")
        ->check(CLI::Range(1, 65'535));
    run->add_option("--rdzv-id,--rdzv_id", run_.run_id,
                    "A name for this run, the same on all nodes");
    run->add_option("--max-restarts,--max_restarts", run_.max_restarts,
                    "Replace a rank that dies or hangs, so many times in the whole job")
        ->check(CLI::Range(0, 1'000'000));
    run->add_option("--spares", run_.spares,
                    "Keep so many Python processes on this node ready to replace a rank")
        ->check(CLI::Range(0, kMaxRanksPerNode));
    run->add_option("--min-ranks,--min_ranks", run_.min_ranks,
                    "Go on without a rank that dies or hangs, while the job keeps so many")
        ->check(CLI::Range(1, kMaxWorldSize));
    const CLI::Option* standalone = run->add_flag("--standalone", "Use one node, as by default");
    const CLI::Option* no_redirect =
        run->add_flag("--no-redirect", "Leave PyTorch's backend alone, as GRADBUS_REDIRECT=0 does");
    AddDuration(run, "--grace-period", run_.grace_period, {},
                "How long ranks may take to end before they are killed; by default 30s")
        ->envname("GRADBUS_GRACE_PERIOD");
    run->callback([this, run, standalone, no_redirect] {
      if (!common_.address.empty()) throw CLI::ExcludesError("--address", "run");
      if (standalone->count() != 0 && run_.nodes > 1)
        throw CLI::ExcludesError("--standalone", "--nnodes");
      run_.command = run->remaining();
      if (!run_.command.empty() && run_.command[0] == "--")
        run_.command.erase(run_.command.begin());
      if (run_.command.empty()) throw CLI::RequiredError("A command");
      run_.redirect = no_redirect->count() == 0;
      run_.socket = common_.socket;
      exit_code_ = RunRanks(CompleteRunOptions(run_));
    });
  }

  void DefineCompletion() {
    app_.add_subcommand("completion", "Print a shell's completion script")
        ->footer("Put this in the shell's startup file: source <(gradbus completion bash)")
        ->callback([this] { fmt::print("{}", CompletionScripts().at(shell_)); })
        ->add_option("shell", shell_, "Which")
        ->required()
        ->transform(CLI::IsMember({"bash", "zsh"}, CLI::ignore_case));
    CLI::App* complete = app_.add_subcommand("complete")->group("")->fallthrough(false);
    complete->prefix_command()->callback([this, complete] {
      std::vector<std::string> words = complete->remaining();
      if (!words.empty() && words[0] == "--") words.erase(words.begin());
      for (const std::string& candidate : Candidates(app_, common_, words))
        fmt::println("{}", candidate);
    });
  }

  CLI::App app_{"Starts jobs, and shows and controls what gradbusd is doing.", "gradbus"};
  int exit_code_ = kDone;

  CommonOptions common_ = {shm::SocketFromEnvironment(), "", {}};
  RunOptions run_;
  std::string job_;
  std::string group_;
  std::string reason_;
  std::string key_;
  std::string shell_;
  std::string file_ = config::kSystemFile;
  std::string output_ = "gradbus-trace.json";
  std::vector<std::string> words_;
  Milliseconds interval_{1'000};
  Milliseconds duration_{10'000};
  std::optional<Milliseconds> timeout_;
  uint64_t count_ = 0;
  bool ready_ = false;
  bool undo_ = false;
};

int Fail(const std::exception& error, ExitCode code) {
  std::fprintf(stderr, "gradbus: %s\n", error.what());
  return code;
}

}  // namespace
}  // namespace gradbus::cli

int main(int argc, char** argv) try {
  return gradbus::cli::CommandLine().Run(argc, argv);
} catch (const gradbus::cli::Failure& failure) {
  return gradbus::cli::Fail(failure, failure.code());
} catch (const gradbus::Error& error) {
  const bool bad = error.code() == gradbus::ErrorCode::kInvalidArgument;
  return gradbus::cli::Fail(error, bad ? gradbus::cli::kBadInput : gradbus::cli::kNoAnswer);
} catch (const std::exception& error) {
  return gradbus::cli::Fail(error, gradbus::cli::kNoAnswer);
}
