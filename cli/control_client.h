#pragma once

#include <functional>
#include <string>

#include "cli/commands.h"
#include "proto/control.grpc.pb.h"

namespace gradbus::cli {

using Stub = v1::Control::Stub;

// A connection to a daemon's gRPC control service. A call that fails throws a Failure.
class ControlClient {
 public:
  // Connects to the daemon that ChooseDaemon() returns, and never starts one.
  explicit ControlClient(const CommonOptions& common,
                         Milliseconds timeout = std::chrono::seconds(10));

  // Returns the daemon's socket path or TCP address.
  const std::string& endpoint() const { return endpoint_; }

  template <class Request, class Response>
  Response Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                const Request& request = {}) {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + timeout_);
    Response response;
    Check((stub_.*method)(&context, request, &response));
    return response;
  }
  v1::GetStatusResponse GetStatus() { return Call(&Stub::GetStatus); }
  // Passes each batch of events to `take`, until the trace ends or `take` returns false.
  void Trace(const v1::TraceRequest& request,
             const std::function<bool(const v1::TraceResponse&)>& take);

 private:
  void Check(const grpc::Status& call) const;

  std::string endpoint_;
  Stub stub_;
  const Milliseconds timeout_;
  const bool tcp_;
};

// Returns `text`, or throws an error that calls it `what` if it is not UTF-8, which gRPC needs.
std::string Utf8(std::string text, const char* what);

enum class Json : uint8_t { kIndented, kOneLine };
std::string JsonText(const google::protobuf::Message& message, Json style = Json::kIndented);

}  // namespace gradbus::cli
