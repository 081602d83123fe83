#pragma once

#include <functional>
#include <memory>
#include <string>

#include "cli/commands.h"
#include "proto/control.pb.h"

namespace gradbus::cli {

// A connection to a daemon's control service. A call that fails throws a Failure.
class ControlClient {
 public:
  // Looks where a client would, but starts nothing.
  explicit ControlClient(const CommonOptions& common,
                         Milliseconds timeout = std::chrono::seconds(10));
  ~ControlClient();

  // Its socket or its address.
  const std::string& endpoint() const { return endpoint_; }

  v1::GetStatusResponse GetStatus();
  v1::DiagnoseResponse Diagnose(const v1::DiagnoseRequest& request);
  v1::AbortResponse Abort(const v1::AbortRequest& request);
  v1::DrainResponse Drain(const v1::DrainRequest& request);
  v1::ExamineResponse Examine();
  v1::GetConfigResponse GetConfig();
  v1::ConfigChange SetConfig(const v1::SetConfigRequest& request);
  v1::ConfigChange ReloadConfig();
  // Goes on until the trace ends, or `take` returns false.
  void Trace(const v1::TraceRequest& request,
             const std::function<bool(const v1::TraceResponse&)>& take);

 private:
  class Calls;

  std::string endpoint_;
  std::unique_ptr<Calls> calls_;
};

// gRPC carries only UTF-8. Throws if `text`, which is the user's `what`, is not.
std::string Utf8(std::string text, const char* what);

enum class Json : uint8_t { kIndented, kOneLine };
std::string JsonText(const google::protobuf::Message& message, Json style = Json::kIndented);

}  // namespace gradbus::cli
