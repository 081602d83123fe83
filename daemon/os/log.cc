#include "daemon/os/log.h"

#include <absl/log/globals.h>
#include <absl/log/initialize.h>
#include <absl/log/log_sink_registry.h>
#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/spdlog.h>

#include <array>
#include <memory>
#include <mutex>
#include <utility>

#include "config/json.h"
#include "daemon/os/log_writer.h"

namespace gradbus {
namespace {

class JsonMessage final : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& message, const std::tm& /*time*/,
              spdlog::memory_buf_t& line) override {
    line.append(config::JsonString({message.payload.begin(), message.payload.end()}));
  }
  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<JsonMessage>();
  }
};

constexpr Milliseconds kFlushTimeout{500};

// Formats lines for the writer, and says how many it has dropped once it takes lines again.
class WriterSink final : public spdlog::sinks::base_sink<std::mutex> {
 protected:
  void sink_it_(const spdlog::details::log_msg& message) override {
    if (dropped_ != 0) {
      const std::string notice =
          fmt::format("dropped {} lines while nobody read the log", dropped_);
      if (Write({message.logger_name, spdlog::level::warn, notice})) dropped_ = 0;
    }
    if (!Write(message)) ++dropped_;
  }
  void flush_() override { writer_.Flush(kFlushTimeout); }

 private:
  bool Write(const spdlog::details::log_msg& message) {
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    return writer_.Write({line.data(), line.size()});
  }

  LogWriter& writer_ = LogWriter::Start();
  uint64_t dropped_ = 0;
};

class GrpcSink final : public absl::LogSink {
 public:
  void Send(const absl::LogEntry& entry) override {
    Log(LogLevel::kWarning, fmt::format("gRPC: {:?}", entry.text_message()));
  }
};

// Passes gRPC's log lines to the daemon's log, so that they have the same format.
void CaptureGrpcLog() {
  static GrpcSink sink;
  absl::InitializeLog();
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kWarning);
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(&sink);
}

}  // namespace

void OpenLog(std::string_view format) {
  spdlog::set_default_logger(
      std::make_shared<spdlog::logger>("gradbusd", std::make_shared<WriterSink>()));
  CaptureGrpcLog();
  if (format != "json") return;
  auto formatter = std::make_unique<spdlog::pattern_formatter>(spdlog::pattern_time_type::utc);
  formatter->add_flag<JsonMessage>('j').set_pattern(
      R"({"time":"%Y-%m-%dT%H:%M:%S.%fZ","level":"%l","message":%j})");
  spdlog::set_formatter(std::move(formatter));
}

void FlushLog() { spdlog::default_logger()->flush(); }

void SetLogLevel(const std::string& level) { spdlog::set_level(spdlog::level::from_str(level)); }

void Log(LogLevel level, std::string_view line) {
  constexpr std::array kLevels = {spdlog::level::info, spdlog::level::warn, spdlog::level::err};
  spdlog::log(kLevels.at(static_cast<size_t>(level)), line);
}

}  // namespace gradbus
