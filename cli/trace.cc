// `gradbus trace`: writes the Trace Event Format, the JSON that Perfetto and Chrome read.
#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <fstream>
#include <map>
#include <optional>
#include <set>
#include <tuple>

#include "base/error.h"
#include "base/printable.h"
#include "cli/control_client.h"
#include "cli/find_daemon.h"
#include "cli/text.h"
#include "config/json.h"

namespace gradbus::cli {
namespace {

// Returns the seconds until each known rank's arrival.
std::map<int, double> ArrivalsOf(const v1::Operation& operation) {
  std::map<int, double> arrivals;
  for (int i = 0; i < operation.arrival_seconds_size(); ++i) {
    const int rank = i < operation.arrival_ranks_size() ? operation.arrival_ranks(i) : i;
    arrivals[rank] = operation.arrival_seconds(i);
  }
  return arrivals;
}

using config::JsonString;

std::atomic<bool> interrupted = false;

// Writes the file. A job appears as a process, and each group and each of its ranks as a thread.
class TraceWriter {
 public:
  explicit TraceWriter(const std::string& path) : path_(path), file_(path) {
    file_ << R"({"displayTimeUnit": "ms", "traceEvents": [)";
    Flush();
  }

  void Add(const v1::TraceEvent& event, double now) {
    const v1::Operation& operation = event.operation();
    const double opened = now - operation.seconds_ago();
    if (!event.error().empty()) {
      ++failures;
      return Write(
          R"("ph": "i", "s": "t", "name": "failure", {}, "ts": {}, "args": {{"error": {}}})",
          TrackOf(event, kGroup).ids, Microseconds(opened), JsonString(event.error()));
    }
    ++operations;
    const double complete = opened + operation.arriving_seconds();
    AddGpuSpans(event, opened);
    if (operation.has_message()) return AddMessage(event, complete);
    // Operations on GPUs overlap.
    WriteSpan(
        operation.gpu_spans().empty() ? TrackOf(event, kGroup) : FreeTrackOf(event, "", complete),
        operation.kind(), complete,
        complete + operation.staging_seconds() + operation.engine_seconds(),
        fmt::format(R"("operation": {}, "generation": {}, "bytes": {}, "nonfinite_ranks": [{}])",
                    operation.number(), event.generation(), operation.bytes(),
                    fmt::join(operation.nonfinite_ranks(), ", ")));
    for (const auto& [rank, seconds] : ArrivalsOf(operation)) {
      const double arrival = opened + seconds;
      if (Microseconds(arrival) >= Microseconds(complete)) continue;
      WriteSpan(TrackOf(event, rank), "waits for other ranks", arrival, complete,
                fmt::format(R"("operation": {})", operation.number()));
    }
  }

  // Draws what a group still waits for when the trace ends at `now`.
  void AddWaits(const v1::Diagnosis& found, double now) {
    if (found.ended() || found.group().state() == v1::Group::FAILED) return;
    v1::TraceEvent event;
    event.set_job_id(found.job_id());
    event.set_job_name(found.job_name());
    event.set_group(found.group().name());
    if (found.stall().seconds() >= kMinWaitSeconds) AddStall(event, found, now);
    for (const v1::AwaitedMessage& message : found.awaited_messages()) {
      if (message.seconds() < kMinWaitSeconds) continue;
      ++waiting;
      // Each has a track of its own, since they overlap.
      const std::string note = fmt::format(" ({} of tag {}, peer {})", Printable(message.kind()),
                                           message.tag(), message.peer());
      WriteSpan(TrackOf(event, message.rank(), note), message.kind() + " (unfinished)",
                now - message.seconds(), now,
                fmt::format(R"("peer": {}, "tag": {}, "bytes": {})", message.peer(), message.tag(),
                            message.bytes()));
    }
  }

  void Close() {
    file_ << "\n]}\n";
    Flush();
  }

  uint64_t operations = 0;
  uint64_t failures = 0;
  uint64_t waiting = 0;

 private:
  struct Track {
    std::string ids;
    int64_t busy_until = 0;
  };

  static constexpr int kGroup = -1;
  static constexpr int kMaxParallelTracks = 32;
  // A shorter wait may belong to an operation that began after the trace had ended.
  static constexpr double kMinWaitSeconds = 0.1;

  // What began before the trace is cut off at its start.
  static int64_t Microseconds(double seconds) { return std::llround(std::max(seconds, 0.0) * 1e6); }

  template <class... Args>
  void Write(fmt::format_string<Args...> format, Args&&... args) {
    file_ << (std::exchange(first_, false) ? "\n{" : ",\n{")
          << fmt::format(format, std::forward<Args>(args)...) << '}';
  }

  // Writes a span that begins after the track's last one, since viewers drop spans that overlap.
  void WriteSpan(Track& track, const std::string& name, double begin, double end,
                 std::string_view args) {
    const int64_t start = std::max(Microseconds(begin), track.busy_until);
    track.busy_until = std::max(Microseconds(end), start + 1);
    Write(R"("ph": "X", "name": {}, {}, "ts": {}, "dur": {}, "args": {{{}}})", JsonString(name),
          track.ids, start, track.busy_until - start, args);
  }

  void AddStall(const v1::TraceEvent& event, const v1::Diagnosis& found, double now) {
    ++waiting;
    const v1::Stall& stall = found.stall();
    const double opened = now - stall.seconds();
    const std::string args = fmt::format(
        R"("operation": {}, "generation": {}, "awaited_ranks": [{}])", stall.operation(),
        found.group().generation(), fmt::join(stall.awaited_ranks(), ", "));
    WriteSpan(TrackOf(event, kGroup),
              (stall.operation() == 0 ? "join" : stall.kind()) + " (unfinished)", opened, now,
              args);
    const auto record =
        std::ranges::find(found.history(), stall.operation(), &v1::Operation::number);
    std::map<int, double> arrivals;
    if (record != found.history().end()) arrivals = ArrivalsOf(*record);
    for (const v1::Rank& entry : found.group().ranks()) {
      const int rank = entry.rank();
      if (stall.awaited_ranks().empty() || std::ranges::count(stall.awaited_ranks(), rank) != 0)
        continue;
      const double arrival = opened + std::max(arrivals[rank], 0.0);
      WriteSpan(TrackOf(event, rank), "waits for other ranks", arrival, now, args);
    }
  }

  void AddGpuSpans(const v1::TraceEvent& event, double opened) {
    for (const v1::Operation::GpuSpan& span : event.operation().gpu_spans()) {
      const double begin = opened + span.begin_seconds();
      WriteSpan(
          FreeTrackOf(event, ", GPU " + Printable(span.kind()), begin), span.kind(), begin,
          opened + span.end_seconds(),
          fmt::format(R"("operation": {}, "bytes": {})", event.operation().number(), span.bytes()));
    }
  }

  // Returns the first of some tracks of the group that is free at that time.
  Track& FreeTrackOf(const v1::TraceEvent& event, const std::string& note, double time) {
    for (int number = 1;; ++number) {
      Track& track =
          TrackOf(event, kGroup, number == 1 ? note : fmt::format("{} ({})", note, number));
      if (track.busy_until <= Microseconds(time) || number == kMaxParallelTracks) return track;
    }
  }

  // Draws a message from when its two sides had come, on the track of its side on this node.
  void AddMessage(const v1::TraceEvent& event, double matched) {
    const v1::Operation& operation = event.operation();
    const v1::Operation::Message& message = operation.message();
    const int rank = operation.kind() == "send" ? message.sender() : message.receiver();
    WriteSpan(TrackOf(event, rank, " (messages)"), operation.kind(), matched,
              matched + operation.engine_seconds(),
              fmt::format(R"("sender": {}, "receiver": {}, "tag": {}, "bytes": {})",
                          message.sender(), message.receiver(), message.tag(), operation.bytes()));
  }

  Track& TrackOf(const v1::TraceEvent& event, int rank, std::string_view note = "") {
    const std::string suffix =
        rank == kGroup ? std::string(note) : fmt::format(", rank {}{}", rank, note);
    const uint64_t job = event.job_id();
    if (jobs_.insert(job).second) {
      Write(R"("ph": "M", "name": "process_name", "pid": {}, "args": {{"name": {}}})", job,
            JsonString(Printable(event.job_name())));
    }
    const auto [entry, fresh] = tracks_.try_emplace({job, event.group(), suffix});
    if (fresh) {
      // Viewers take a thread with its process's number for that process's main one.
      entry->second.ids = fmt::format(R"("pid": {}, "tid": {})", job, (1 << 30) + tracks_.size());
      Write(R"("ph": "M", "name": "thread_name", {}, "args": {{"name": {}}})", entry->second.ids,
            JsonString("group " + Printable(event.group()) + suffix));
    }
    return entry->second;
  }

  void Flush() {
    if (file_.flush()) return;
    throw Failure(kNoAnswer, fmt::format("cannot write {:?}: {}; choose another --output", path_,
                                         DescribeErrno(errno)));
  }

  const std::string path_;
  std::ofstream file_;
  bool first_ = true;
  std::set<uint64_t> jobs_;
  std::map<std::tuple<uint64_t, std::string, std::string>, Track> tracks_;
};

}  // namespace

ExitCode Trace(const CommonOptions& common, const std::string& job, Milliseconds duration,
               const std::string& path) {
  v1::TraceRequest request;
  request.set_job(Utf8(job, "job"));
  request.set_seconds(Seconds(duration));
  // The file is opened only once the daemon has answered, so a refusal keeps an earlier trace.
  std::optional<TraceWriter> writer;
  uint64_t dropped = 0;
  double seconds = 0;
  const auto take = [&](const v1::TraceResponse& batch) {
    if (!writer) {
      writer.emplace(path);
      // The first signal ends the trace, and a second one the process.
      for (const int signal : {SIGINT, SIGTERM})
        sysv_signal(signal, [](int) { interrupted = true; });
      fmt::println(stderr, "Tracing for {}; Ctrl-C ends it sooner.", Duration(Seconds(duration)));
    }
    for (const v1::TraceEvent& event : batch.events()) writer->Add(event, batch.seconds());
    dropped += batch.dropped();
    seconds = batch.seconds();
    return !interrupted;
  };
  try {
    ControlClient daemon(ChooseDaemon(common, job));
    daemon.Trace(request, take);
    v1::DiagnoseRequest query;
    query.set_job(request.job());
    query.set_history(true);
    const v1::DiagnoseResponse diagnosis = daemon.Call(&Stub::Diagnose, query);
    for (const v1::Diagnosis& found : diagnosis.groups()) {
      if (writer) writer->AddWaits(found, seconds);
    }
  } catch (const Failure&) {
    // The trace is kept, since it may show how the daemon failed.
    if (writer) writer->Close();
    throw;
  }
  if (!writer) throw Failure(kNoAnswer, "the daemon has sent no trace");
  writer->Close();
  if (common.json) {
    fmt::println(
        R"({{"file": {}, "operations": {}, "failures": {}, "dropped": {}, "waiting": {}}})",
        JsonString(path), writer->operations, writer->failures, dropped, writer->waiting);
  } else {
    fmt::println("Wrote {} and {} to {:?}; open it in Perfetto.{}{}",
                 Counted(writer->operations, "operation"), Counted(writer->failures, "failure"),
                 path, dropped == 0 ? "" : fmt::format(" {} more came too fast.", dropped),
                 writer->waiting == 0 ? ""
                                      : fmt::format(" It ends with {} still waiting.",
                                                    Counted(writer->waiting, "operation")));
  }
  return kDone;
}

}  // namespace gradbus::cli
