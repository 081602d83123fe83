#include "cli/control_client.h"

#include <fcntl.h>
#include <google/protobuf/json/json.h>
#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/security/credentials.h>
#include <utf8_validity.h>

#include <utility>

#include "base/version.h"
#include "config/file.h"
#include "proto/control.grpc.pb.h"
#include "shm/endpoint.h"

namespace gradbus::cli {
namespace {

using Stub = v1::Control::Stub;

// Sets `socket` to the one that it has reached.
UniqueFd Dial(const std::optional<std::string>& chosen, std::string& socket) {
  socket = chosen.value_or(shm::kSystemSocket);
  shm::Dialed dialed = shm::Dial(shm::ControlSocket(socket), SOCK_STREAM);
  if (!chosen && dialed.no_listener()) {
    shm::CheckPrivateFolder();
    socket = shm::PrivateSocket();
    dialed = shm::Dial(shm::ControlSocket(socket), SOCK_STREAM);
    if (dialed.no_listener()) {
      Throw(ErrorCode::kDaemonUnavailable,
            "no daemon is running at {:?} or {:?}; a training job starts one, or name yours with "
            "--socket",
            shm::kSystemSocket, socket);
    }
  }
  if (!dialed.socket) throw shm::DialError(socket, dialed.error);
  fcntl(dialed.socket.get(), F_SETFL, O_NONBLOCK);
  return std::move(dialed.socket);
}

std::shared_ptr<grpc::Channel> Open(const CommonOptions& common, std::string& endpoint) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  if (common.address.empty()) {
    return grpc::CreateCustomInsecureChannelFromFd(
        "gradbusd", Dial(common.socket, endpoint).Release(), arguments);
  }
  endpoint = common.address;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetSslTargetNameOverride("gradbusd");
  const auto& [certificate, key, authority] = common.tls;
  return grpc::CreateCustomChannel(
      "dns:///" + common.address,
      grpc::SslCredentials(
          {config::ReadPem(authority), config::ReadPem(key), config::ReadPem(certificate)}),
      arguments);
}

}  // namespace

class ControlClient::Calls {
 public:
  Calls(const CommonOptions& common, Milliseconds timeout, std::string& endpoint)
      : stub_(Open(common, endpoint)),
        endpoint_(endpoint),
        timeout_(timeout),
        tcp_(!common.address.empty()) {}

  template <class Request, class Response>
  Response Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                const Request& request = {}) {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + timeout_);
    Response response;
    Check((stub_.*method)(&context, request, &response));
    return response;
  }

  void Trace(const v1::TraceRequest& request,
             const std::function<bool(const v1::TraceResponse&)>& take) {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + timeout_ +
                         Milliseconds(static_cast<int64_t>(request.seconds() * 1000)));
    const auto reader = stub_.Trace(&context, request);
    bool wanted = true;
    for (v1::TraceResponse batch; wanted && reader->Read(&batch);) wanted = take(batch);
    if (!wanted) context.TryCancel();
    const grpc::Status status = reader->Finish();
    if (wanted) Check(status);
  }

 private:
  void Check(const grpc::Status& call) const {
    switch (call.error_code()) {
      case grpc::OK:
        return;
      case grpc::INVALID_ARGUMENT:
        throw Failure(kBadInput, call.error_message());
      case grpc::PERMISSION_DENIED:
        throw Failure(kNotPermitted, call.error_message());
      case grpc::NOT_FOUND:
        throw Failure(kNoSuchJob, call.error_message());
      case grpc::RESOURCE_EXHAUSTED:
      case grpc::FAILED_PRECONDITION:
        throw Failure(kNoAnswer, call.error_message());
      case grpc::UNIMPLEMENTED:
        throw Failure(kNoAnswer, fmt::format("gradbusd at {:?} is older than gradbus {}, and lacks "
                                             "this command; upgrade it",
                                             endpoint_, kVersion));
      default:
        throw Failure(
            kNoAnswer,
            fmt::format("gradbusd at {:?} gave no answer ({}); check {}", endpoint_,
                        call.error_message(),
                        tcp_ ? "its control-address, and that each side's authority has signed the "
                               "other's certificate"
                             : "whether its process is stopped"));
    }
  }

  Stub stub_;
  const std::string& endpoint_;
  const Milliseconds timeout_;
  const bool tcp_;
};

ControlClient::ControlClient(const CommonOptions& common, Milliseconds timeout)
    : calls_(std::make_unique<Calls>(common, timeout, endpoint_)) {}

ControlClient::~ControlClient() = default;

v1::GetStatusResponse ControlClient::GetStatus() { return calls_->Call(&Stub::GetStatus); }

v1::DiagnoseResponse ControlClient::Diagnose(const v1::DiagnoseRequest& request) {
  return calls_->Call(&Stub::Diagnose, request);
}

v1::AbortResponse ControlClient::Abort(const v1::AbortRequest& request) {
  return calls_->Call(&Stub::Abort, request);
}

v1::DrainResponse ControlClient::Drain(const v1::DrainRequest& request) {
  return calls_->Call(&Stub::Drain, request);
}

v1::ExamineResponse ControlClient::Examine() { return calls_->Call(&Stub::Examine); }

v1::GetConfigResponse ControlClient::GetConfig() { return calls_->Call(&Stub::GetConfig); }

v1::ConfigChange ControlClient::SetConfig(const v1::SetConfigRequest& request) {
  return calls_->Call(&Stub::SetConfig, request);
}

v1::ConfigChange ControlClient::ReloadConfig() { return calls_->Call(&Stub::ReloadConfig); }

void ControlClient::Trace(const v1::TraceRequest& request,
                          const std::function<bool(const v1::TraceResponse&)>& take) {
  calls_->Trace(request, take);
}

std::string Utf8(std::string text, const char* what) {
  if (utf8_range::IsStructurallyValid(text)) return text;
  throw Failure(kBadInput, fmt::format("the {} {:?} is not UTF-8; retype it", what, text));
}

std::string JsonText(const google::protobuf::Message& message, Json style) {
  google::protobuf::json::PrintOptions options;
  options.add_whitespace = style == Json::kIndented;
  options.always_print_fields_with_no_presence = true;
  options.preserve_proto_field_names = true;
  options.unquote_int64_if_possible = true;
  std::string text;
  const absl::Status printed = google::protobuf::json::MessageToJsonString(message, &text, options);
  if (!printed.ok()) Throw(ErrorCode::kInternal, "cannot write JSON: {}", printed.ToString());
  return options.add_whitespace ? text : text + "\n";
}

}  // namespace gradbus::cli
