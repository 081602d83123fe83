// `gradbus doctor`: checks the daemon and its node, runs the self-test, and says what to fix.
#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <ranges>

#include "base/version.h"
#include "cli/control_client.h"
#include "cli/self_test.h"
#include "cli/self_test_memory.h"

namespace gradbus::cli {
namespace {

using Check = v1::Check;

// Loading the CUDA driver can take long.
constexpr std::chrono::seconds kDoctorTimeout{60};

class DoctorChecks {
 public:
  explicit DoctorChecks(const CommonOptions& common) : common_(common) {
    const bool remote = !common.address.empty();
    // The self-test's client also keeps a private daemon from exiting.
    if (!remote && !Try("socket", [&] { self_test_.emplace(common.socket.value_or("")); })) return;
    Try("control", [&] { AskDaemon(); });
    if (self_test_ && !draining_) {
      Reduce(*self_test_);
    } else {
      Add("reduction", Check::SKIPPED,
          self_test_ ? "the daemon is draining" : "it needs the daemon's socket");
    }
  }

  const v1::ExamineResponse& report() const { return report_; }

 private:
  void Add(std::string_view name, Check::Verdict verdict, std::string_view finding,
           std::string_view fix = "") {
    Check& check = *report_.add_checks();
    check.set_name(name);
    check.set_verdict(verdict);
    check.set_finding(finding);
    check.set_fix(fix);
  }

  template <class Body>
  bool Try(std::string_view name, Body body) try {
    body();
    return true;
  } catch (const std::exception& error) {
    // An error message ends in its fix, after the last semicolon.
    const std::string_view message = error.what();
    const size_t cut = std::min(message.rfind("; "), message.size());
    Add(name, Check::FAILED, message.substr(0, cut),
        message.substr(std::min(cut + 2, message.size())));
    return false;
  }

  // Returns whether the daemon reports that the latest self-test has staged anything.
  bool SelfTestHasStaged() const {
    const v1::GetStatusResponse status = ControlClient(common_, kDoctorTimeout).GetStatus();
    const auto jobs = status.jobs() | std::views::reverse;
    const auto job = std::ranges::find(jobs, std::string_view(SelfTest::kJobName), &v1::Job::name);
    return job != jobs.end() &&
           std::ranges::any_of(job->groups(0).ranks(), &v1::Rank::staged_bytes);
  }

  void ReduceOnGpu(const SelfTest& test, int ordinal, std::string_view name) {
    bool staged = false;
    const std::string done = test.ReduceOnGpu(ordinal, [&] { staged = SelfTestHasStaged(); });
    if (!staged) return Add(name, Check::OK, done);
    Add(name, Check::WARNING,
        done + ", but only through copies, since the daemon cannot open their memory",
        "let the daemon share its trainers' PID and IPC namespaces");
  }

  void Reduce(const SelfTest& test) {
    Try("reduction", [&] { Add("reduction", Check::OK, test.Reduce()); });
    int gpus = 0;
    try {
      gpus = static_cast<int>(SelfTestMemory::Gpus().size());
    } catch (const Error& error) {
      return Add("gpus", Check::SKIPPED, "this command sees no GPU: " + error.message());
    }
    for (int ordinal = 0; ordinal < gpus; ++ordinal) {
      const std::string name = fmt::format("gpu{}", ordinal);
      Try(name, [&] { ReduceOnGpu(test, ordinal, name); });
    }
    if (gpus == 1) return;
    Try("gpus", [&] {
      try {
        Add("gpus", Check::OK, test.ReduceAcrossGpus(gpus));
      } catch (const Exception& error) {
        // The daemon's own check has said how much a missing NCCL matters.
        if (error.status() != GRADBUS_UNSUPPORTED) throw;
        Add("gpus", Check::SKIPPED, error.what());
      }
    });
  }

  void AskDaemon() {
    ControlClient daemon(common_, kDoctorTimeout);
    const v1::Daemon running = daemon.GetStatus().daemon();
    const std::string found = fmt::format("gradbusd answers at {:?}", daemon.endpoint());
    draining_ = running.draining();
    if (draining_) {
      Add("socket", Check::FAILED, found + ", but is draining, and takes no new job",
          "restart it, or run gradbus drain --undo");
    } else {
      Add("socket", Check::OK, found);
    }
    const std::string versions =
        fmt::format("gradbus {}, gradbusd {}", kVersion, running.version());
    if (running.version() == kVersion) {
      Add("versions", Check::OK, versions);
    } else {
      Add("versions", Check::WARNING, versions,
          "install the same version of both, and restart the daemon");
    }
    CheckConfig(daemon.Call(&Stub::GetConfig));
    report_.MergeFrom(daemon.Call(&Stub::Examine));
  }

  void CheckConfig(const v1::GetConfigResponse& config) {
    if (!config.reload_error().empty()) {
      return Add("config", Check::FAILED, "the last reload was refused: " + config.reload_error(),
                 "mend the file before the daemon restarts, and run gradbus config reload");
    }
    std::vector<std::string> keys;
    for (const v1::Setting& setting : config.needs_restart()) keys.push_back(setting.key());
    if (keys.empty()) return Add("config", Check::OK, "all that it has read is in effect");
    Add("config", Check::WARNING, fmt::format("not yet in effect: {}", fmt::join(keys, ", ")),
        "restart the daemon");
  }

  const CommonOptions& common_;
  std::optional<SelfTest> self_test_;
  bool draining_ = false;
  v1::ExamineResponse report_;
};

std::string Text(const v1::ExamineResponse& report) {
  const std::string indent = "\n" + std::string(22, ' ');
  std::string text;
  for (const Check& check : report.checks()) {
    text += fmt::format("{:<9}{:<13}{}{}\n",
                        absl::AsciiStrToLower(Check::Verdict_Name(check.verdict())), check.name(),
                        absl::StrReplaceAll(check.finding(), {{"\n", indent}}),
                        check.fix().empty() ? "" : indent + "fix: " + check.fix());
  }
  return text;
}

}  // namespace

ExitCode Doctor(const CommonOptions& common) {
  const DoctorChecks checks(common);
  const v1::ExamineResponse& report = checks.report();
  fmt::print("{}", common.json ? JsonText(report) : Text(report));
  return std::ranges::count(report.checks(), Check::FAILED, &Check::verdict) == 0 ? kDone
                                                                                  : kUnhealthy;
}

}  // namespace gradbus::cli
